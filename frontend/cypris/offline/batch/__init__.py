"""OpenAI's batch files, in and out."""
