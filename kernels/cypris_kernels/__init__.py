"""Triton kernels, each beside its torch reference.

A module's plainly named function picks by device: `*_triton` on a GPU, `*_reference` on a CPU. The
reference is also the kernel's test oracle. Sizes that change from step to step reach a kernel only
through its grid or through device memory, so a warmed-up kernel never compiles again.
"""
