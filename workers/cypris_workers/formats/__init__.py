"""Quantized formats. Each module turns a layer's checkpoint tensors into a `Quantized`."""
