"""Where a code's bits lie. Codes of 8 bits are plain bytes; narrower ones are cut into a low and a high plane.

A plane of b bits holds each block of 32 codes in b little-endian words. The order is that in which the four threads
that share a row of a matrix instruction's operand want them, so unpacking never moves a value between threads.

At 4 bits, word t (0 to 3) holds the columns 16n + 8j + 2t + h, for n, j and h of 0 and 1, in nibble n of byte 2h + j.
A narrower plane overlays these four words: each nibble's lowest b bits are those of the first of 4 / b consecutive
words, the next b bits those of the second, and so on.
"""

import torch
from torch import Tensor

BLOCK = 32
PLANE_BITS = {2: (2, 0), 3: (2, 1), 4: (4, 0), 5: (4, 1), 6: (4, 2), 8: (8, 0)}


def split_planes(codes: Tensor, bits: int) -> tuple[Tensor, Tensor | None]:
    """All are uint8, a row to a line."""
    low, high = PLANE_BITS[bits]
    if bits == 8:
        return codes, None
    return (_pack(codes & (2**low - 1), low), _pack(codes >> low, high)) if high else (_pack(codes, low), None)


def join_planes(low: Tensor, high: Tensor | None, bits: int) -> Tensor:
    low_bits, high_bits = PLANE_BITS[bits]
    codes = low if bits == 8 else _unpack(low, low_bits)
    return codes if high is None else codes | _unpack(high, high_bits) << low_bits


def _pack(codes: Tensor, bits: int) -> Tensor:
    first, second = codes.reshape(-1, 2, 16).unbind(1)
    words = (first | second << 4).view(-1, 2, 8).transpose(1, 2).reshape(-1, 4 // bits, 4)
    plane = words[:, 0]
    for index in range(1, 4 // bits):
        plane = plane | words[:, index] << bits * index
    return plane.reshape(len(codes), -1)


def _unpack(plane: Tensor, bits: int) -> Tensor:
    words = torch.stack([plane.reshape(-1, 4) >> shift for shift in range(0, 4, bits)], dim=1)
    halves = words.view(-1, 8, 2).transpose(1, 2).reshape(-1, 16)
    return torch.stack([halves, halves >> 4], dim=1).bitwise_and_(2**bits - 1).view(len(plane), -1)
