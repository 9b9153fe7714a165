"""Conversions to and from float8, for any card. Triton has no e4m3 before sm_89, so kernels take it as integers."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from cypris_kernels import card

# Each turns two pairs of bytes, $2, into the float16 of both first bytes, $0, and of both second ones, $1.
_E5M2 = "prmt.b32 $0, $2, 0, 0x2404; and.b32 $1, $2, 0xFF00FF00;"
_E4M3 = """{
    .reg .b32 sorted; .reg .b16 first, second;
    prmt.b32 sorted, $2, 0, 0x3120; mov.b32 {first, second}, sorted;
    cvt.rn.f16x2.e4m3x2 $0, first; cvt.rn.f16x2.e4m3x2 $1, second;
}"""
_MOVED_FIELDS = """{{
    .reg .b32 bits, flips;
    prmt.b32 bits, $2, 0, {selector}; mad.lo.s32 flips, bits, -128, 0x3F7F3F7F; shl.b32 bits, bits, 7;
    lop3.b32 {out}, flips, 0xC000C000, bits, 0x6A;
}}"""  # As `_move_fields`.
_E4M3_BY_FIELDS = _MOVED_FIELDS.format(selector=0x4240, out="$0") + _MOVED_FIELDS.format(selector=0x4341, out="$1")


class Float8(NamedTuple):
    """A type, and how this card reads it."""

    E4M3: tl.constexpr  # Or else e5m2.
    BY_FIELDS: tl.constexpr  # No instruction converts it. That is slower, and yields values 256 times too small.
    PTX: tl.constexpr  # Empty where there is none.


def float8_of(dtype: torch.dtype) -> Float8 | None:
    if dtype.itemsize > 1:
        return None
    e4m3, has_ptx = dtype == torch.float8_e4m3fn, card.current().nvidia and not triton.knobs.runtime.interpret
    by_fields = e4m3 and not (has_ptx and card.current().converts_float8)
    ptx = _E4M3_BY_FIELDS if by_fields else _E4M3 if e4m3 else _E5M2
    return Float8(*map(tl.constexpr, (e4m3, by_fields, ptx if has_ptx else "")))


@triton.jit
def widen(pairs: tl.tensor, FLOAT8: tl.constexpr, ONCE: tl.constexpr) -> tl.tuple:
    """The first and the second byte of each int16, as float16. Multiply them by `widening_factor`.

    Ahead of a product, Triton has every warp that needs a value convert it. With ONCE, they share the results
    through shared memory instead, since it does not move an impure instruction.
    """
    if FLOAT8.PTX != "":
        first, second = tl.inline_asm_elementwise(FLOAT8.PTX, "=r,=r,r", [pairs], (tl.int16, tl.int16), not ONCE, 2)
    elif FLOAT8.E4M3:
        first, second = _move_fields(pairs & 0xFF), _move_fields(pairs >> 8 & 0xFF)
    else:
        first, second = pairs << 8, pairs & -256
    return first.to(tl.float16, bitcast=True), second.to(tl.float16, bitcast=True)


@triton.jit
def widening_factor(FLOAT8: tl.constexpr) -> float:
    return 256.0 if FLOAT8.BY_FIELDS else 1.0


@triton.jit
def _move_fields(byte: tl.tensor) -> tl.tensor:
    """The shift leaves the sign in bit 14. The flips move it up, and a NaN's borrow sets that bit in its place."""
    bits = byte << 7
    return bits ^ (0x3F7F - bits) & -0x4000


@triton.jit
def narrow(x: tl.tensor, FLOAT8: tl.constexpr) -> tl.tensor:
    """The byte nearest to each float32, with ties to even. It saturates, and keeps a NaN."""
    DROPPED: tl.constexpr = 20 if FLOAT8.E4M3 else 21  # Bits of the mantissa.
    LEAST_EXPONENT: tl.constexpr = 127 - (6 if FLOAT8.E4M3 else 14)
    size = tl.minimum(tl.abs(x), 448.0 if FLOAT8.E4M3 else 57344.0)
    exponent = tl.maximum(size.to(tl.int32, bitcast=True) >> 23, LEAST_EXPONENT)
    rounder = (exponent + DROPPED) << 23  # A float whose last bit is worth one of float8's steps at this size.
    steps = (size + rounder.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True) - rounder
    code = tl.where(x == x, steps + ((exponent - LEAST_EXPONENT) << (23 - DROPPED)), 0x7F)
    return (code | x.to(tl.int32, bitcast=True) >> 24 & 0x80).to(tl.uint8)
