"""Embeddings, scores and reranking: prompts that give a vector in place of tokens."""
