"""Tool calls and reasoning: each model's way of writing them, read from its output and enforced on it."""
