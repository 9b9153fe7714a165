"""The process of `cypris run`, `engine` and `frontend`, which starts the others and keeps them running."""
