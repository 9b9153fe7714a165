"""Matrix products for a few tokens, whose whole cost is to stream the weights through the card once."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from cypris_kernels import card
from cypris_kernels.card import await_inputs
from cypris_kernels.linear.tiles import LinearTile

MOST_SPLIT_BLOCKS = 16384


def linear_triton(x: Tensor, weight: Tensor, bias: Tensor | None, gated: bool, tile: LinearTile) -> Tensor:
    outputs, inputs = weight.shape
    out = x.new_empty(len(x), outputs // 2 if gated else outputs)
    blocks = triton.cdiv(outputs, tile.outputs)
    shared = {"GATED": gated, "BLOCK_N": tile.outputs, "BLOCK_K": tile.inputs, "num_warps": tile.warps}
    if tile.tokens == 1:
        _matrix_vector[(blocks,)](out, x, weight, bias, outputs, inputs, **shared, **card.early_launch())
        return out
    assert tile.splits == 1 or blocks <= MOST_SPLIT_BLOCKS
    partials = x.new_empty(blocks, tile.splits, tile.tokens, tile.outputs, dtype=torch.float32)
    _matrix_matrix[(blocks, tile.splits)](
        out,
        x,
        weight,
        bias,
        partials,
        _arrivals(x.device),
        len(x),
        outputs,
        inputs,
        BLOCK_M=tile.tokens,
        SPLITS=tile.splits,
        EVEN=inputs % tile.inputs == 0,
        num_stages=tile.stages,
        **shared,
        **card.early_launch(),
    )
    return out


@functools.cache
def _arrivals(device: torch.device) -> Tensor:
    """Per block of outputs, how many of its splits have finished. All zero between launches."""
    return torch.zeros(MOST_SPLIT_BLOCKS, dtype=torch.int32, device=device)


@triton.jit
def _weight_rows(outputs: tl.tensor, GATED: tl.constexpr, BLOCK_N: tl.constexpr) -> tl.tensor:
    """This program's rows. Gated, they alternate between gate and up, so that each pair meets in one program."""
    index = tl.minimum(tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N), outputs - 1)
    return (index // 2 + index % 2 * (outputs // 2) if GATED else index).to(tl.int64)


@triton.jit
def _finish(
    out: tl.tensor,
    result: tl.tensor,  # [tokens of the tile, rows]
    bias: tl.tensor,  # Or None.
    rows: tl.tensor,
    tokens: tl.tensor,
    outputs: tl.tensor,
    GATED: tl.constexpr,
) -> None:
    if bias is not None:
        result += tl.load(bias + rows).to(tl.float32)[None, :]
    if GATED:
        gate, up = tl.split(tl.reshape(result, [result.shape[0], result.shape[1] // 2, 2]))
        result, outputs = gate * tl.sigmoid(gate) * up, outputs // 2
    token = tl.arange(0, result.shape[0])[:, None]
    column = (tl.program_id(0) * result.shape[1] + tl.arange(0, result.shape[1]))[None, :]
    tl.store(out + token * outputs + column, result, (token < tokens) & (column < outputs))


@triton.jit
def _matrix_vector(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    outputs: int,
    inputs: int,
    GATED: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    rows, lanes = _weight_rows(outputs, GATED, BLOCK_N), tl.arange(0, BLOCK_K)[None, :]
    weights = weight + rows[:, None] * inputs + lanes
    # The first weights are on their way while the kernel before still runs.
    w = tl.load(weights, lanes < inputs, 0.0, eviction_policy="evict_first")
    await_inputs(EARLY)
    total = tl.zeros([BLOCK_N, BLOCK_K], tl.float32)
    for first in range(0, inputs, BLOCK_K):
        part = tl.load(x + first + lanes, first + lanes < inputs, 0.0)
        upcoming = tl.load(
            weights + first + BLOCK_K, first + BLOCK_K + lanes < inputs, 0.0, eviction_policy="evict_first"
        )
        total += w.to(tl.float32) * part.to(tl.float32)
        w = upcoming
    _finish(out, tl.sum(total, 1)[None, :], bias, rows, 1, outputs, GATED)


@triton.jit(do_not_specialize=["tokens"])
def _matrix_matrix(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    tokens: int,
    outputs: int,
    inputs: int,
    GATED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPLITS: tl.constexpr,
    EVEN: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    block, split = tl.program_id(0), tl.program_id(1)
    turns = tl.cdiv(inputs, BLOCK_K)
    start, end = turns * split // SPLITS * BLOCK_K, turns * (split + 1) // SPLITS * BLOCK_K
    rows = _weight_rows(outputs, GATED, BLOCK_N)
    await_inputs(EARLY)

    token, lanes = tl.arange(0, BLOCK_M)[:, None], tl.arange(0, BLOCK_K)[None, :]
    total = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)  # Weights are the wide operand of the matrix instruction.
    for first in range(start, end, BLOCK_K):
        inside = lanes < (BLOCK_K if EVEN else inputs - first)
        w = tl.load(weight + rows[:, None] * inputs + first + lanes, inside, 0.0, eviction_policy="evict_first")
        total = tl.dot(w, tl.trans(tl.load(x + token * inputs + first + lanes, inside & (token < tokens), 0.0)), total)

    result = tl.trans(total)
    if SPLITS == 1:
        _finish(out, result, bias, rows, tokens, outputs, GATED)
    else:  # The split that finishes last adds them all up, in a fixed order.
        slots = partials + (block * SPLITS * BLOCK_M + token) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
        tl.store(slots + split * BLOCK_M * BLOCK_N, result, token < tokens)
        tl.debug_barrier()
        if tl.atomic_add(arrivals + block, 1, sem="acq_rel") == SPLITS - 1:
            tl.store(arrivals + block, 0)
            merged = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
            for other in tl.static_range(SPLITS):
                merged += tl.load(slots + other * BLOCK_M * BLOCK_N, token < tokens, 0.0, cache_modifier=".cg")
            _finish(out, merged, bias, rows, tokens, outputs, GATED)
