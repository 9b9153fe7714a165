"""Splits the projection that steers the scan into its three parts, and gives each its RMS norm, in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from cypris_kernels import card
from cypris_kernels.card import await_inputs
from cypris_kernels.norm import add_norm_reference


def split_and_norm(x: Tensor, gains: list[Tensor], eps: float) -> list[Tensor]:
    """x is [tokens, rank + 2 * modes], and its parts are as wide as their gains."""
    return (split_and_norm_triton if x.is_cuda else split_and_norm_reference)(x, gains, eps)


def split_and_norm_reference(x: Tensor, gains: list[Tensor], eps: float) -> list[Tensor]:
    parts = x.split([len(gain) for gain in gains], dim=1)
    return [add_norm_reference(part, None, gain, eps) for part, gain in zip(parts, gains, strict=True)]


def split_and_norm_triton(x: Tensor, gains: list[Tensor], eps: float) -> list[Tensor]:
    parts, rank, modes = [x.new_empty(len(x), len(gain)) for gain in gains], len(gains[0]), len(gains[1])
    block = triton.next_power_of_2(max(rank, modes))
    _split_and_norm[(len(x), 3)](*parts, x, *gains, eps, rank, modes, block, num_warps=1, **card.early_launch())
    return parts


@triton.jit
def _split_and_norm(
    steps: tl.tensor,
    into: tl.tensor,
    out_of: tl.tensor,
    x: tl.tensor,
    steps_gain: tl.tensor,
    into_gain: tl.tensor,
    out_of_gain: tl.tensor,
    eps: float,
    RANK: tl.constexpr,
    MODES: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    token, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    line = x + token * (RANK + 2 * MODES)
    await_inputs(EARLY)
    if part == 0:
        _norm(steps + token * RANK, line, steps_gain, eps, RANK, BLOCK)
    elif part == 1:
        _norm(into + token * MODES, line + RANK, into_gain, eps, MODES, BLOCK)
    else:
        _norm(out_of + token * MODES, line + RANK + MODES, out_of_gain, eps, MODES, BLOCK)


@triton.jit
def _norm(out: tl.tensor, x: tl.tensor, gains: tl.tensor, eps: float, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    own, gain = tl.load(x + columns, inside, 0.0).to(tl.float32), tl.load(gains + columns, inside)
    normed = (own * tl.rsqrt(tl.sum(own * own) / WIDTH + eps)).to(gain.dtype)
    tl.store(out + columns, normed.to(tl.float32) * gain.to(tl.float32), inside)
