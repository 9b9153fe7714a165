"""OpenAI's API, as a translation to `cypris.generation` and back."""
