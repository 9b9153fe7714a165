"""A packed matrix as kernels take it: a tuple of pointers, and its layout as a compile-time constant."""

import functools
import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from cypris_kernels.packed.layout import FLOAT4, STEP, Packed
from cypris_kernels.packed.planes import PLANE_BITS

LONGEST_SPAN = 256


class Parts(NamedTuple):
    low: Tensor  # int32
    high: Tensor | None
    scales: Tensor
    shifts: Tensor | None
    steps: Tensor | None
    tables: Tensor | None


class Form(NamedTuple):
    """It leaves out the matrix's size, so that a model's matrices can share their compiled kernels."""

    BITS: int
    LOW_BITS: int
    HIGH_BITS: int
    GROUP: int  # 0 if a row is one group.
    SPAN: int  # A power of two. So many aligned columns always have one scale.
    FLOAT8: bool
    FLOAT4: float  # If the table is that of float4_e2m1 times a factor, the factor. Or 0.
    LOOKS_UP: bool  # Whether it has any other table.
    ROW_TABLES: bool
    SHIFT: str
    MIDDLE: int  # The code that stands for 0, before any zero is taken off.


def parts_of(weight: Packed) -> Parts:
    high = None if weight.high is None else weight.high.view(torch.int32)
    return Parts(weight.low.view(torch.int32), high, weight.scales, weight.shifts, weight.steps, weight.tables)


def form_of(weight: Packed) -> Form:
    layout = weight.layout
    group, bits = layout.group if layout.groups > 1 else 0, layout.bits
    span = STEP if layout.stepped else math.gcd(group, LONGEST_SPAN)
    middle = 2 ** (bits - 1) if layout.kind == "integer" and bits < 8 and layout.shift != "offsets" else 0
    float4 = _float4_factor(layout.table)
    return Form(
        bits,
        *PLANE_BITS[bits],
        group,
        span,
        layout.kind == "float8",
        float4,
        weight.tables is not None and not float4,
        layout.kind == "row tables",
        layout.shift or "",
        middle,
    )


@functools.cache
def _float4_factor(table: tuple[float, ...]) -> float:
    """Working out such a table's entries is several times as fast as looking them up."""
    return next((factor for factor in (1.0, 2.0) if table == tuple(factor * entry for entry in FLOAT4)), 0.0)


@triton.jit
def small_float(words: tl.tensor, EXPONENT: tl.constexpr, MANTISSA: tl.constexpr) -> tl.tensor:
    """The float in each word's highest bits, as a float32 with the same fields: its exponent lacks the larger bias."""
    MASK: tl.constexpr = (2 ** (EXPONENT + MANTISSA) - 1 << 23 - MANTISSA) - 2**31
    return (words >> 8 - EXPONENT & MASK).to(tl.float32, bitcast=True)


@triton.jit
def load_affine(
    parts: Parts,
    rows: tl.tensor,
    spans: tl.tensor,
    row_spans: tl.tensor,
    FORM: tl.constexpr,
    SPAN: tl.constexpr,
    RAGGED: tl.constexpr = False,  # Spans may pass the row's end, and then read as 0.
) -> tl.tuple:
    """The scales, shifts and steps (0 if absent) at some spans of SPAN columns, of which a row has `row_spans`."""
    if FORM.GROUP == SPAN:
        places = rows * row_spans + spans
    elif FORM.GROUP:
        places = rows * ((row_spans - 1) // (FORM.GROUP // SPAN) + 1) + spans // (FORM.GROUP // SPAN)
    else:
        places = rows + 0 * spans
    present, absent = spans < row_spans if RAGGED else None, 0 if RAGGED else None
    shift = tl.load(parts.shifts + places, present, absent) if parts.shifts is not None else 0
    steps = tl.load(parts.steps + rows * row_spans + spans, present, absent) if parts.steps is not None else 0
    return tl.load(parts.scales + places, present, absent), shift, steps


@triton.jit
def apply_steps(affine: tl.tuple, FORM: tl.constexpr, DTYPE: tl.constexpr) -> tl.tuple:
    """From `load_affine`'s result: the scales, and the zeros or offsets."""
    scale, shift, steps = affine
    scale, shift = scale.to(DTYPE), shift.to(DTYPE)
    if len(steps.shape) and FORM.SHIFT == "offsets":
        scale, shift = scale * (steps & 15).to(DTYPE), shift * (steps >> 4).to(DTYPE)
    elif len(steps.shape):
        scale *= steps.to(tl.int8).to(DTYPE)
    return scale, shift
