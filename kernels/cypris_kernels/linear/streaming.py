"""Matrix products for a few tokens, whose whole cost is to stream the weights through the card once.

More tokens than a tile has go in blocks, each of which streams them again.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from cypris_kernels import card
from cypris_kernels.card import await_inputs
from cypris_kernels.linear.epilogue import MOST_SPLIT_BLOCKS, arrivals_on, finish, finish_split, own_tokens, weight_rows
from cypris_kernels.linear.tiles import StreamingTile


def streaming_linear(x: Tensor, weight: Tensor, bias: Tensor | None, gated: bool, tile: StreamingTile) -> Tensor:
    outputs, inputs = weight.shape
    out = x.new_empty(len(x), outputs // 2 if gated else outputs)
    blocks = triton.cdiv(outputs, tile.outputs)
    shared = {"GATED": gated, "BLOCK_N": tile.outputs, "BLOCK_K": tile.inputs, "num_warps": tile.warps}
    if tile.tokens == 1:
        _matrix_vector[(blocks,)](out, x, weight, bias, outputs, inputs, **shared, **card.early_launch())
        return out
    assert tile.splits == 1 or (blocks <= MOST_SPLIT_BLOCKS and len(x) <= tile.tokens)
    partials = x.new_empty(
        blocks if tile.splits > 1 else 1, tile.splits, tile.tokens, tile.outputs, dtype=torch.float32
    )
    _matrix_matrix[(blocks, tile.splits, triton.cdiv(len(x), tile.tokens))](
        out,
        x,
        weight,
        bias,
        partials,
        arrivals_on(x.device),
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
    rows, lanes = weight_rows(outputs, GATED, BLOCK_N), tl.arange(0, BLOCK_K)[None, :]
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
    finish(out, tl.sum(total, 1)[None, :], bias, rows, 1, outputs, GATED)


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
    split, turns = tl.program_id(1), tl.cdiv(inputs, BLOCK_K)
    start, end = turns * split // SPLITS * BLOCK_K, turns * (split + 1) // SPLITS * BLOCK_K
    rows = weight_rows(outputs, GATED, BLOCK_N)
    out, x, tokens = own_tokens(out, x, tokens, outputs // 2 if GATED else outputs, inputs, BLOCK_M)
    await_inputs(EARLY)

    token, lanes = tl.arange(0, BLOCK_M)[:, None], tl.arange(0, BLOCK_K)[None, :]
    total = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)  # Weights are the wide operand of the matrix instruction.
    for first in range(start, end, BLOCK_K):
        inside = lanes < (BLOCK_K if EVEN else inputs - first)
        w = tl.load(weight + rows[:, None] * inputs + first + lanes, inside, 0.0, eviction_policy="evict_first")
        part = tl.load(x + token * inputs + first + lanes, inside & (token < tokens), 0.0)
        total = tl.dot(w, tl.trans(part), total, input_precision="ieee")

    finish_split(out, tl.trans(total), bias, partials, arrivals, rows, tokens, outputs, GATED, SPLITS)
