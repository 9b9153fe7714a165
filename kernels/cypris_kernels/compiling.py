"""Compiles kernels side by side, which shortens a first start."""

import contextlib
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import triton
from triton.runtime.jit import JITFunction, KernelInterface

from cypris_kernels.garbage import no_collections

MOST_THREADS = 8  # Part of a compilation is Python, so more gain little.


@contextlib.contextmanager
def compiling_only() -> Iterator[None]:
    """Inside, a launch runs nothing, and its outputs stay undefined. Afterwards its kernel is compiled and loaded.

    No other thread may launch a kernel meanwhile.
    """
    asked = {}

    def launcher(function: JITFunction, grid: tuple[int, ...]) -> Callable[..., None]:
        def ask(*arguments: Any, **options: Any) -> None:
            kernel = function.run(*arguments, grid=grid, warmup=True, **options)
            asked[id(kernel)] = kernel
            if isinstance(kernel, triton.FutureKernel) and kernel.future and kernel.future.done():
                kernel.result()  # From now on Triton finds it by a much cheaper key.

        return ask

    threads = min(MOST_THREADS, len(os.sched_getaffinity(0)))
    with ThreadPoolExecutor(
        threads, initializer=torch.cuda.set_device, initargs=(torch.cuda.current_device(),)
    ) as pool:
        launching, KernelInterface.__getitem__ = KernelInterface.__getitem__, launcher
        try:
            # In some releases of Python, a collection breaks `ast.parse` when several threads call it.
            with no_collections(), triton.AsyncCompileMode(pool):
                yield
        finally:
            KernelInterface.__getitem__ = launching
        compiled = {kernel.result() if isinstance(kernel, triton.FutureKernel) else kernel for kernel in asked.values()}
        build_launcher = triton.runtime.driver.active.launcher_cls  # With the C compiler, into Triton's cache.
        list(pool.map(lambda kernel: build_launcher(kernel.src, kernel.metadata), compiled))
    # All launchers are modules of one name. Loaded on several threads, a kernel could get another's.
    for kernel in compiled:
        assert kernel.run
