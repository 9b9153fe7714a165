"""Prepares tokens for a packed matrix: puts them in its columns' order, or rounds them to its 8-bit type."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from cypris_kernels import card
from cypris_kernels.card import await_inputs
from cypris_kernels.packed.layout import UNUSED

BLOCK = 1024
LARGEST = {torch.int8: 127.0, torch.float8_e4m3fn: 448.0}
LEAST_PEAK = 1e-12  # A token of zeros must not be divided by zero.


def reorder_triton(x: Tensor, order: Tensor) -> Tensor:
    out = x.new_empty(len(x), len(order))
    grid = (len(x), triton.cdiv(len(order), BLOCK))
    _reorder[grid](out, x, order, x.shape[1], len(order), UNUSED, BLOCK, **card.early_launch())
    return out


@triton.jit
def _reorder(
    out: tl.tensor,
    x: tl.tensor,
    order: tl.tensor,
    inputs: int,
    columns: int,
    UNUSED: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    source = tl.load(order + column, column < columns, UNUSED)
    await_inputs(EARLY)
    tl.store(
        out + token * columns + column, tl.load(x + token * inputs + source, source != UNUSED, 0.0), column < columns
    )


def narrow_reference(x: Tensor, dtype: torch.dtype, highest_peak: float) -> tuple[Tensor, Tensor]:
    """x in 8 bits, and each token's scale as float32."""
    largest = LARGEST[dtype]
    scales = x.float().abs().amax(1).clamp(LEAST_PEAK, highest_peak) / largest
    scaled = (x.float() / scales[:, None]).clamp(-largest, largest)
    return (scaled if dtype.is_floating_point else scaled.round()).to(dtype), scales


def narrow_triton(x: Tensor, dtype: torch.dtype, highest_peak: float) -> tuple[Tensor, Tensor]:
    out, scales = torch.empty_like(x, dtype=dtype), x.new_empty(len(x), dtype=torch.float32)
    block = triton.next_power_of_2(x.shape[1])
    _narrow[(len(x),)](
        out,
        scales,
        x,
        highest_peak,
        LEAST_PEAK,
        LARGEST[dtype],
        x.shape[1],
        block,
        num_warps=min(max(block // 1024, 1), 16),
        **card.early_launch(),
    )
    return out, scales


@triton.jit
def _narrow(
    out: tl.tensor,
    scales: tl.tensor,
    x: tl.tensor,
    highest_peak: float,
    LEAST_PEAK: tl.constexpr,
    LARGEST: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_inputs(EARLY)
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    values = tl.load(x + token * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
    scale = tl.minimum(tl.maximum(tl.max(tl.abs(values)), LEAST_PEAK), highest_peak) / LARGEST
    scaled = tl.clamp(values * (1 / scale), -LARGEST, LARGEST, tl.PropagateNan.ALL)
    if out.dtype.element_ty.is_int():  # An integer cannot carry a NaN on, so the scale does.
        scaled, scale = tl.floor(scaled + 0.5), scale + 0 * tl.sum(values)
    tl.store(out + token * WIDTH + columns, scaled, columns < WIDTH)
    tl.store(scales + token, scale)
