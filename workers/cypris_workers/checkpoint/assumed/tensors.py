"""Tensors that take no memory, and have only such contents as decide a layout."""

import functools
from pathlib import Path

import torch
from torch import Tensor

from cypris_workers.checkpoint.stored import Stored
from cypris_workers.formats.fields import words_for


def stand_in(path: Path, key: str, tensor: Tensor) -> Stored:
    return Stored(path, key, tuple(tensor.shape), tensor.dtype, lambda: tensor)


def filled(shape: tuple[int, ...], dtype: torch.dtype, value: int = 0) -> Tensor:
    return torch.full((), value).to(dtype).expand(shape)


def of_bytes(contents: bytes) -> Tensor:
    return torch.frombuffer(bytearray(contents), dtype=torch.uint8)


@functools.cache
def packed_zeros(groups: int, rows: int, bits: int, symmetric: bool) -> Tensor:
    """[groups, words]: the middle code for every row, or else the lowest."""
    cycle = sum(symmetric << (bits * field + bits - 1) for field in range(32)).to_bytes(4 * bits, "little")
    return of_bytes(cycle).view(torch.int32).repeat(-(-rows // 32))[: words_for(rows, bits)].expand(groups, -1)


@functools.cache
def shuffled_groups(inputs: int, group: int) -> Tensor:
    """Each input's group under act-order. Layers that read the same activations get the same order."""
    return (torch.randperm(inputs, generator=torch.Generator().manual_seed(0)) // group).int()
