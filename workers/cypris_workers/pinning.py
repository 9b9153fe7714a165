"""Host memory that a card can read and write by itself."""

import contextlib
import functools
import logging
import mmap
import weakref

import numpy as np
import torch
from torch import Tensor

PORTABLE_AND_MAPPED = 3

log = logging.getLogger(__name__)


@functools.cache
def can_pin() -> bool:
    try:
        torch.empty(1, device="cpu", pin_memory=True)
    except RuntimeError:
        log.warning("Pinned memory is not available, so steps overlap less.")
        return False
    return True


def host_block(size: int, device: torch.device) -> Tensor:
    """Bytes, pinned for a card if it allows that. torch's own pinning would round them up to a power of two."""
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    block = torch.from_numpy(owner := np.frombuffer(pages, np.uint8))
    if device.type == "cuda" and can_pin():
        runtime = torch.cuda.cudart()
        if int(runtime.cudaHostRegister(block.data_ptr(), size, PORTABLE_AND_MAPPED)):
            log.warning("%.1f GiB of host memory cannot be pinned, so copies to and from it are slow.", size / 2**30)
            with contextlib.suppress(RuntimeError):  # CUDA reports the failure again at the next launch.
                torch.ones(1, device=device)
        else:
            weakref.finalize(owner, runtime.cudaHostUnregister, block.data_ptr()).atexit = False
    return block
