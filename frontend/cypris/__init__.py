"""Cypris, an LLM inference server. This package is its command and its HTTP frontend."""

__version__ = "0.1.0"
__all__ = ["__version__"]
