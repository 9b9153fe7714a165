"""Images, from what a client sends to the arrays and tokens that the engine takes."""
