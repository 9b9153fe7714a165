"""Vectors in place of tokens: embeddings, and the scores of cross-encoders."""
