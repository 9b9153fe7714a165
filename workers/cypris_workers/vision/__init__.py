"""Vision towers: transformers' own modules, which turn an image into vectors of the language model's width."""
