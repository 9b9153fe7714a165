"""Holds Python's garbage collector off, for work that a collection would break or slow."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def no_collections() -> Iterator[None]:
    """Every capture of a CUDA graph needs this: a collection may destroy an older graph, which voids the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
