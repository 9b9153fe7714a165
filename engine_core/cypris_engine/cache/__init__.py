"""The KV cache: its pages, who holds them, and how they are found again."""
