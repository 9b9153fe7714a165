"""Gets narrow fields out of packed words. All arithmetic is on bytes, so that a piece takes little memory."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from cypris_workers.checkpoint.stored import Stored

_MAPPED: ContextVar[dict[int, Tensor]] = ContextVar("mapped")


def unpack_fields(words: Tensor, bits: int, count: int) -> Tensor:
    """[lines, count] uint8: the first fields of each line of `words`, which is a little-endian bit stream."""
    stream = words.contiguous().view(-1).view(torch.uint8).view(len(words), -1)
    period = math.lcm(bits, 8) // 8  # Bytes, after which fields start at the same bits again.
    if short := -stream.shape[1] % period:
        stream = torch.nn.functional.pad(stream, (0, short))
    cycles = stream.view(len(words), -1, period)

    def field_at(bit: int) -> Tensor:
        byte, shift = divmod(bit, 8)
        value = cycles[:, :, byte] >> shift if shift else cycles[:, :, byte]
        if shift + bits > 8:
            value = value | cycles[:, :, byte + 1] << 8 - shift
        return value if shift + bits == 8 else value & 2**bits - 1

    return torch.stack([field_at(bit) for bit in range(0, 8 * period, bits)], dim=2).flatten(1)[:, :count]


def words_for(count: int, bits: int, dtype: torch.dtype = torch.int32) -> int:
    return -(-count * bits // (8 * dtype.itemsize))


def by_columns(stored: Stored, bits: int | None = None) -> Callable[[slice, torch.device], Tensor]:
    """Reads the columns that hold some outputs, from a tensor in whose lines each output has `bits` or one element.

    Such a piece lies on every page of the tensor, so `keeping_mappings` saves mapping them again for the next.
    """

    def read(rows: slice, device: torch.device) -> Tensor:
        mapped, width = _MAPPED.get({}), bits or 8 * stored.dtype.itemsize
        if id(stored) not in mapped:
            mapped[id(stored)] = stored.read()
        first, end = (words_for(row, width, stored.dtype) for row in (rows.start, rows.stop))
        return mapped[id(stored)][:, first:end].to(device)

    return read


@contextmanager
def keeping_mappings() -> Iterator[None]:
    """Each also holds a file open, so none may outlive the reading of its matrix."""
    token = _MAPPED.set({})
    try:
        yield
    finally:
        _MAPPED.reset(token)
