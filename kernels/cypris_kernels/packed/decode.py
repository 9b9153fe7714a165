"""Turns a tile of any packed matrix into numbers, on any card; and the kernel that only does that."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from cypris_kernels import card
from cypris_kernels.card import await_inputs
from cypris_kernels.packed.layout import Packed
from cypris_kernels.packed.parts import Parts, apply_steps, form_of, load_affine, parts_of, small_float

BLOCK_N, BLOCK_K = 8, 512
# Triton may permute decoded columns to suit the matrix instruction that it picks for a tile, and so reorder a sum. An
# invariant product therefore has one tile, with so many tokens.
INVARIANT_TOKENS = 32


def dequantize_triton(weight: Packed, dtype: torch.dtype, rows: Tensor | None = None) -> Tensor:
    """[rows, columns], of all rows or of those named. The columns are not put back in the inputs' order."""
    count, columns = len(weight if rows is None else rows), weight.layout.columns
    out = weight.low.new_empty(count, columns, dtype=dtype)
    _dequantize[(triton.cdiv(count, BLOCK_N), triton.cdiv(columns, BLOCK_K))](
        out, parts_of(weight), rows, count, columns, form_of(weight), BLOCK_N, BLOCK_K, **card.early_launch()
    )
    return out


@triton.jit(do_not_specialize=["count"])
def _dequantize(
    out: tl.tensor,
    parts: Parts,
    named: tl.tensor,  # Or None.
    count: int,
    COLUMNS: tl.constexpr,
    FORM: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_inputs(EARLY)
    lines, first = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N), tl.program_id(1) * BLOCK_K
    rows = tl.load(named + lines, lines < count, 0) if named is not None else tl.minimum(lines, count - 1)
    values = decode(parts, rows.to(tl.int64), first, COLUMNS, FORM, BLOCK_K)
    columns = (first + tl.arange(0, BLOCK_K))[None, :]
    tl.store(
        out + lines.to(tl.int64)[:, None] * COLUMNS + columns, values, (lines < count)[:, None] & (columns < COLUMNS)
    )


@triton.jit
def decode(
    parts: Parts, rows: tl.tensor, first: tl.tensor, COLUMNS: tl.constexpr, FORM: tl.constexpr, BLOCK_K: tl.constexpr
) -> tl.tensor:
    """[rows, BLOCK_K] float32, from column `first`. Columns past the end are finite."""
    codes = _load_plane(parts.low, rows, first, COLUMNS, FORM.LOW_BITS, BLOCK_K)
    if FORM.HIGH_BITS:
        codes |= _load_plane(parts.high, rows, first, COLUMNS, FORM.HIGH_BITS, BLOCK_K) << FORM.LOW_BITS
    if FORM.FLOAT4 != 0:
        values = small_float(codes << 28, 2, 1) * (2.0**126 * FORM.FLOAT4)
    elif parts.tables is not None:
        values = tl.load(parts.tables + (rows[:, None] * 16 if FORM.ROW_TABLES else 0) + codes).to(tl.float32)
    elif FORM.FLOAT8:  # Its fields, moved to those of a float16. Not every card can convert it.
        values = (codes << 7 & 0xBF80).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * 256
    else:  # Adding to a float's bits is several times as fast as converting.
        values = (codes + 0x4B400000).to(tl.float32, bitcast=True) - (0xC00000 + FORM.MIDDLE)

    SPAN: tl.constexpr = min(FORM.SPAN, 32)  # With one span to a tile, Triton would load its scale for every column.
    spans = first // SPAN + tl.arange(0, BLOCK_K // SPAN)
    if COLUMNS % BLOCK_K:
        spans = tl.minimum(spans, (COLUMNS - 1) // SPAN)
    affine = load_affine(parts, rows[:, None, None], spans[None, :, None], (COLUMNS + SPAN - 1) // SPAN, FORM, SPAN)
    scale, shift = apply_steps(affine, FORM, tl.float32)
    values = values.reshape(rows.shape[0], BLOCK_K // SPAN, SPAN)
    values = (values - shift) * scale if FORM.SHIFT == "zeros" else values * scale + shift
    return values.reshape(rows.shape[0], BLOCK_K)


@triton.jit
def _load_plane(
    plane: tl.tensor,
    rows: tl.tensor,
    first: tl.tensor,
    COLUMNS: tl.constexpr,
    BITS: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """[rows, BLOCK_K] int32 in the order of the columns. Bytes keep their sign."""
    WORDS: tl.constexpr = BLOCK_K * BITS // 32
    index = (tl.multiple_of(first // 32 * BITS, WORDS) + tl.arange(0, WORDS))[None, :]
    words = tl.load(plane + rows[:, None] * (COLUMNS * BITS // 32) + index, index < COLUMNS * BITS // 32, 0)[:, :, None]
    if BITS == 8:
        codes = words << (24 - 8 * tl.arange(0, 4))[None, None, :] >> 24
    else:
        words = (words >> (BITS * tl.arange(0, 4 // BITS))[None, None, :]).reshape(
            rows.shape[0], BLOCK_K // 32, 1, 4, 1
        )
        pair, half = tl.arange(0, 4)[None, None, :, None, None], tl.arange(0, 2)[None, None, None, None, :]
        codes = words >> (16 * half + 8 * (pair % 2) + 4 * (pair // 2)) & 2**BITS - 1
    return codes.reshape(rows.shape[0], BLOCK_K)
