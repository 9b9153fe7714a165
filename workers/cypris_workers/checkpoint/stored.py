"""A tensor in a file, known by its header until it is read."""

import math
import mmap
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from os.path import commonpath
from pathlib import Path

import torch
from torch import Tensor

from cypris_proto.errors import StartupError

FLOAT_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
NAMED_TYPES = {  # As configs and --dtype call them.
    "half": torch.float16,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "float": torch.float32,
    "float32": torch.float32,
}
COPIED_AT_ONCE = 2**24  # Elements. Mapped pages count as the process's memory until they are unmapped.
MAPPED_FROM = 2**17  # Bytes. Fewer are sooner read than mapped.


@dataclass(frozen=True)
class Stored:
    path: Path
    key: str  # Its name in the file.
    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[], Tensor]  # On the CPU. It is called again for each piece, unless it is `computed`.
    computed: bool = False  # A read makes all of it, where others only map the file.

    def __str__(self) -> str:
        return f"{self.key} in {self.path.name}"

    def contents(self) -> bytes:
        """For remembering what follows from a small tensor of integers, which thousands of experts may repeat."""
        return self.read().numpy().tobytes()

    def fill(self, target: Tensor) -> None:
        at_once = max(1, len(target) if self.computed else COPIED_AT_ONCE // math.prod(self.shape[1:]))
        for first in range(0, len(target), at_once):
            target[first : first + at_once].copy_(self.read()[first : first + at_once])


def map_tensor(
    path: Path,
    key: str,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    start: int,
    strides: tuple[int, ...] | None = None,
    *,
    file_size: int = 0,
) -> Stored:
    """The tensor that begins at byte `start`. Each read has a mapping of its own, which ends with its last view."""
    count = span_of(shape, strides)
    if start + (size := count * dtype.itemsize) > (file_size or path.stat().st_size):
        raise StartupError(f"{path} is cut short: it ends before {key} does")

    def read() -> Tensor:
        if not count:
            return torch.empty(shape, dtype=dtype)
        flat = torch.frombuffer(_bytes_of(path, start, size), dtype=dtype)
        return flat.as_strided(shape, strides) if strides else flat.view(shape)

    return Stored(path, key, shape, dtype, read)


def span_of(shape: tuple[int, ...], strides: tuple[int, ...] | None) -> int:
    """The elements from a tensor's first to its last."""
    if (count := math.prod(shape)) and strides:
        return 1 + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
    return count


def _bytes_of(path: Path, start: int, size: int) -> bytearray | memoryview:
    file, skipped = os.open(path, os.O_RDONLY), start % mmap.ALLOCATIONGRANULARITY
    try:
        if size < MAPPED_FROM:
            return bytearray(os.pread(file, size, start))
        return memoryview(mmap.mmap(file, skipped + size, access=mmap.ACCESS_COPY, offset=start - skipped))[skipped:]
    finally:
        os.close(file)


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def lacking(names: Collection[str], files: Mapping[str, Path]) -> StartupError:
    """`files` has the file of each tensor that is there. That of the first name's closest neighbour is blamed."""
    first = min(names).replace(".", "/")
    closest = max(files, key=lambda name: len(commonpath([name.replace(".", "/").lstrip("/"), first])), default=None)
    return StartupError(f"{files[closest].name if closest else 'the checkpoint'} lacks {some(names)}")


def some(names: Iterable[str], most: int = 4) -> str:
    listed = sorted(names)
    return ", ".join(listed[:most]) + (f" and {len(listed) - most} more" if len(listed) > most else "")
