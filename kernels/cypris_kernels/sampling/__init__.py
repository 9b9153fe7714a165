"""Sampling steps, applied in turn to `scores`: [samples, vocabulary] float32.

Settings live in per-row tables on the device, and `rows` ([samples] int32) says which row each line
of `scores` belongs to. A program whose row has a step switched off ends at once.

The common steps (`bias`, `penalties`, `truncate`, `pick`) are kernels of their own. All others work on one line,
as links of `chain`. A masked score is -inf, and no step hides a NaN. With `drafts`, a row has several lines.
"""
