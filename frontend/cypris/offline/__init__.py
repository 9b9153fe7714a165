"""Use without a server: the `LLM` class and batch files, on the frontend's own request path."""
