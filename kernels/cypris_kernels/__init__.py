"""Triton kernels, each beside its torch reference.

A module's plainly named function picks by device: `*_triton` on a GPU; on a CPU, `*_cpu` if there is
one and it could be built, or else `*_reference`. The reference is also the kernels' test oracle.

Sizes that change from step to step reach a kernel only through its grid or through device memory, so a
warmed-up kernel never compiles again.
"""
