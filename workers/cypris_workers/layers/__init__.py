"""The blocks that models are wired from. A layer knows its checkpoint tensors and its kernels."""
