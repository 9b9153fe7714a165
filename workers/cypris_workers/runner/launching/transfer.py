"""Copies between host and device that do not wait for the steps before them."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from cypris_workers.pinning import can_pin


def upload(array: NDArray[Any], target: Tensor) -> Tensor:
    """The array may change as soon as this returns: torch keeps the pinned copy until the device has read it."""
    source = torch.from_numpy(array)
    return target.copy_(source.pin_memory() if target.is_cuda and can_pin() else source, non_blocking=True)


def to_device(array: NDArray[Any], device: torch.device) -> Tensor:
    return upload(array, torch.empty_like(torch.from_numpy(array), device=device))


def download(source: Tensor) -> Tensor:
    """A host copy, whose values are there once the device has done all that is queued so far."""
    pinned = source.is_cuda and can_pin()
    return torch.empty(source.shape, dtype=source.dtype, pin_memory=pinned).copy_(source, non_blocking=pinned)


def reserve_pinned(largest: int, each: int = 8) -> None:
    """Stock torch's cache with pinned blocks of every size, since pinning memory takes milliseconds."""
    if can_pin():
        sizes = [2**power for power in range(largest.bit_length() + 1)]
        blocks = [torch.empty(size, dtype=torch.uint8, pin_memory=True) for size in sizes * each]
        blocks.clear()
