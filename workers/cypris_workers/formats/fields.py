"""Gets narrow fields out of packed words. All arithmetic is on bytes, so that a piece takes little memory."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from cypris_workers.checkpoint.stored import Stored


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

    Such a piece lies on every page of the tensor, so the mapping is kept until the last piece has been read.
    """
    mapped, width = functools.cache(stored.read), bits or 8 * stored.dtype.itemsize

    def read(rows: slice, device: torch.device) -> Tensor:
        first, end = (words_for(row, width, stored.dtype) for row in (rows.start, rows.stop))
        piece = mapped()[:, first:end].to(device)
        if end >= stored.shape[1]:
            mapped.cache_clear()
        return piece

    return read
