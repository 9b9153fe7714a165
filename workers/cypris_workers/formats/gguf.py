"""GGUF's quantized types. A row is a run of blocks, each of which holds its own scales and 32 or 256 codes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from cypris_kernels.packed.layout import FLOAT4, Layout, Unpacked
from cypris_workers.formats.mxfp4 import powers_of_two

IQ4_TABLE = tuple(map(float, (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)))


@dataclass(frozen=True)
class BlockType:
    name: str
    length: int  # Codes in a block.
    parts: tuple[int, ...]  # The bytes of each of a block's fields.
    unpack: Callable[..., Unpacked]  # From the fields of many blocks, a block to a line.
    bits: int
    group: int = 32
    traits: dict[str, Any] = field(default_factory=dict)  # The rest of its layout.

    @property
    def size(self) -> int:
        return sum(self.parts)

    def layout(self, inputs: int) -> Layout:
        traits: dict[str, Any] = {"scale_dtype": torch.float16} | self.traits
        return Layout(inputs=inputs, columns=inputs, bits=self.bits, group=self.group, **traits)

    def unpack_rows(self, rows: Tensor) -> Unpacked:
        """`rows` is [rows, bytes] uint8, as in the file."""
        blocks = self.unpack(*rows.reshape(-1, self.size).split(list(self.parts), dim=1))
        return Unpacked._make(None if part is None else part.reshape(len(rows), -1) for part in blocks)


def _spread(data: Tensor, bits: int, run: int) -> Tensor:
    """A byte to each field of `bits`. A run of bytes holds that many fields in its lowest bits, then the next ones."""
    runs = data.unflatten(1, (-1, run))
    return torch.stack([runs >> shift for shift in range(0, 8, bits)], dim=2).flatten(1).bitwise_and_(2**bits - 1)


def _half(data: Tensor) -> Tensor:
    return data.view(torch.float16)


def _signed(sixes: Tensor) -> Tensor:
    return sixes.view(torch.int8) - 32


def _q4_0(scale: Tensor, codes: Tensor) -> Unpacked:
    return Unpacked(_spread(codes, 4, 16), _half(scale))


def _q4_1(scale: Tensor, offset: Tensor, codes: Tensor) -> Unpacked:
    return _q4_0(scale, codes)._replace(shifts=_half(offset))


def _q5_0(scale: Tensor, high: Tensor, low: Tensor) -> Unpacked:
    return Unpacked(_spread(low, 4, 16) | _spread(high, 1, 1) << 4, _half(scale))


def _q5_1(scale: Tensor, offset: Tensor, high: Tensor, low: Tensor) -> Unpacked:
    return _q5_0(scale, high, low)._replace(shifts=_half(offset))


def _q8_0(scale: Tensor, codes: Tensor) -> Unpacked:
    return Unpacked(codes, _half(scale))


def _q2_k(steps: Tensor, codes: Tensor, scale: Tensor, minimum: Tensor) -> Unpacked:
    return Unpacked(_spread(codes, 2, 32), _half(scale), -_half(minimum), steps)


def _q3_k(high: Tensor, low: Tensor, steps_low: Tensor, steps_high: Tensor, scale: Tensor) -> Unpacked:
    steps = _signed(_spread(steps_low, 4, 8) | _spread(steps_high, 2, 4) << 4)
    return Unpacked(_spread(low, 2, 32) | _spread(high, 1, 32) << 2, _half(scale), steps=steps.view(torch.uint8))


def _q4_k(scale: Tensor, minimum: Tensor, factors: Tensor, codes: Tensor) -> Unpacked:
    """Each 32 codes have a 6-bit factor of the scale and one of the minimum. They are multiplied out."""
    # Eight bytes hold the first four of each, below the top bits of the last four. Their nibbles follow.
    first, nibbles = factors[:, :8], _spread(factors[:, 8:], 4, 4)
    sixes = torch.cat([(first & 63).view(-1, 2, 4), (nibbles | first >> 6 << 4).view(-1, 2, 4)], dim=2)
    return Unpacked(_spread(codes, 4, 32), _half(scale) * sixes[:, 0], -_half(minimum) * sixes[:, 1])


def _q5_k(scale: Tensor, minimum: Tensor, factors: Tensor, high: Tensor, low: Tensor) -> Unpacked:
    lower = _q4_k(scale, minimum, factors, low)
    return lower._replace(codes=lower.codes | _spread(high, 1, 32) << 4)


def _q6_k(low: Tensor, high: Tensor, steps: Tensor, scale: Tensor) -> Unpacked:
    return Unpacked(_spread(low, 4, 64) | _spread(high, 2, 32) << 4, _half(scale), steps=steps)


def _iq4_xs(scale: Tensor, factors_high: Tensor, factors_low: Tensor, codes: Tensor) -> Unpacked:
    factors = _signed(_spread(factors_low, 4, 1) | _spread(factors_high, 2, 1) << 4)
    return Unpacked(_spread(codes, 4, 16), _half(scale) * factors)


def _mxfp4(exponent: Tensor, codes: Tensor) -> Unpacked:
    return Unpacked(_spread(codes, 4, 16), powers_of_two(exponent))


_OFFSETS = {"shift": "offsets"}
_STEPS = {"stepped": True}
_TABLE = {"kind": "table", "table": IQ4_TABLE}
_FLOAT4 = {"kind": "table", "table": FLOAT4, "scale_dtype": torch.bfloat16}

# By the numbers that files use.
BLOCK_TYPES = {
    2: BlockType("Q4_0", 32, (2, 16), _q4_0, bits=4),
    3: BlockType("Q4_1", 32, (2, 2, 16), _q4_1, bits=4, traits=_OFFSETS),
    6: BlockType("Q5_0", 32, (2, 4, 16), _q5_0, bits=5),
    7: BlockType("Q5_1", 32, (2, 2, 4, 16), _q5_1, bits=5, traits=_OFFSETS),
    8: BlockType("Q8_0", 32, (2, 32), _q8_0, bits=8),
    10: BlockType("Q2_K", 256, (16, 64, 2, 2), _q2_k, bits=2, group=256, traits=_OFFSETS | _STEPS),
    11: BlockType("Q3_K", 256, (32, 64, 8, 4, 2), _q3_k, bits=3, group=256, traits=_STEPS),
    12: BlockType("Q4_K", 256, (2, 2, 12, 128), _q4_k, bits=4, traits=_OFFSETS),
    13: BlockType("Q5_K", 256, (2, 2, 12, 32, 128), _q5_k, bits=5, traits=_OFFSETS),
    14: BlockType("Q6_K", 256, (128, 64, 16, 2), _q6_k, bits=6, group=256, traits=_STEPS),
    20: BlockType("IQ4_NL", 32, (2, 16), _q4_0, bits=4, traits=_TABLE),
    23: BlockType("IQ4_XS", 256, (2, 2, 4, 128), _iq4_xs, bits=4, traits=_TABLE),
    39: BlockType("MXFP4", 32, (1, 16), _mxfp4, bits=4, traits=_FLOAT4),
}
