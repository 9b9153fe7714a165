"""A worker: it reads the checkpoint, holds the model and the KV cache, and runs steps."""
