"""From tokens to their experts and weights, in one launch.

Programs share out the logits of a block of tokens, and the one that finishes last chooses.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from cypris_kernels import card
from cypris_kernels.card import await_inputs
from cypris_kernels.experts.reference import LEAST_TOTAL
from cypris_kernels.experts.tiles import routing_tile
from cypris_kernels.experts.weights import Router
from cypris_kernels.linear.epilogue import MOST_SPLIT_BLOCKS, arrivals_on

BARRED = tl.constexpr(-(2**31))  # Below the key of every float.


class Choice(NamedTuple):
    """Both are [tokens, chosen]. A place in them is a "pair" of a token and an expert."""

    experts: Tensor  # int32. A token's are distinct and in range, even if it is NaN.
    weights: Tensor  # float32


def route_triton(x: Tensor, router: Router) -> Choice:
    (tokens, hidden), count, routing = x.shape, len(router.weight), router.routing
    tile, shape = routing_tile(tokens, router.weight), (tokens, routing.chosen)
    choice = Choice(x.new_empty(shape, dtype=torch.int32), x.new_empty(shape, dtype=torch.float32))
    blocks = triton.cdiv(tokens, tile.tokens)
    assert blocks <= MOST_SPLIT_BLOCKS
    _route[(triton.cdiv(count, tile.rows), blocks)](
        *choice,
        x.new_empty(tokens, count, dtype=torch.float32),
        arrivals_on(x.device),
        x,
        router.weight,
        router.bias,
        router.correction,
        tokens,
        count,
        hidden,
        routing,
        triton.next_power_of_2(routing.groups),
        triton.next_power_of_2(count // routing.groups),
        LEAST_TOTAL,
        tile.tokens,
        tile.rows,
        tile.columns,
        num_warps=tile.warps,
        num_stages=tile.stages,
        **card.early_launch(),
    )
    return choice


@triton.jit(do_not_specialize=["tokens"])
def _route(
    chosen: tl.tensor,
    weights: tl.tensor,
    logits: tl.tensor,
    arrivals: tl.tensor,
    x: tl.tensor,
    matrix: tl.tensor,
    bias: tl.tensor,  # Or None.
    correction: tl.tensor,  # Or None.
    tokens: int,
    COUNT: tl.constexpr,
    HIDDEN: tl.constexpr,
    ROUTING: tl.constexpr,
    GROUPS: tl.constexpr,  # This and the next are rounded up to powers of two.
    GROUP: tl.constexpr,
    LEAST_TOTAL: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    block = tl.program_id(1)
    # Tokens and rows past the end repeat the last one, and store the same values in the same places.
    token = tl.minimum(block * BLOCK_M + tl.arange(0, BLOCK_M), tokens - 1).to(tl.int64)[:, None]
    rows = tl.minimum(tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N), COUNT - 1)
    if BLOCK_M == 1:
        own = _one_logit(x + token * HIDDEN, matrix + rows[:, None] * HIDDEN, HIDDEN, BLOCK_K, EARLY)
    else:
        own = _many_logits(x + token * HIDDEN, matrix + rows[:, None] * HIDDEN, HIDDEN, BLOCK_K, EARLY)
    if bias is not None:
        own += tl.load(bias + rows)[None, :].to(tl.float32)
    tl.store(logits + token * COUNT + rows[None, :], own)
    tl.debug_barrier()
    if tl.atomic_add(arrivals + block, 1, sem="acq_rel") == tl.num_programs(0) - 1:
        tl.store(arrivals + block, 0)
        SIZE: tl.constexpr = COUNT // ROUTING.groups
        place = tl.arange(0, GROUPS * GROUP)[None, :]
        expert = place if SIZE == GROUP else place // GROUP * SIZE + place % GROUP
        real = (place % GROUP < SIZE) & (expert < COUNT)
        scores = _scores(tl.load(logits + token * COUNT + expert, real, -float("inf"), cache_modifier=".cg"), ROUTING)
        merits = scores + tl.load(correction + expert, real, 0.0) if correction is not None else scores
        if ROUTING.kept_groups < ROUTING.groups:
            real &= _in_kept_group(tl.where(real, merits, -float("inf")).reshape(BLOCK_M, GROUPS, GROUP), ROUTING)
        ranks = _ranks(merits, real, ROUTING.chosen)
        taken = ranks < ROUTING.chosen
        if ROUTING.renormalized:
            scores /= tl.sum(tl.where(taken, scores, 0.0), 1, keep_dims=True) + LEAST_TOTAL
        tl.store(chosen + token * ROUTING.chosen + ranks, expert, taken)
        tl.store(weights + token * ROUTING.chosen + ranks, scores * ROUTING.factor, taken)


@triton.jit
def _one_logit(
    x: tl.tensor, row: tl.tensor, HIDDEN: tl.constexpr, BLOCK_K: tl.constexpr, EARLY: tl.constexpr
) -> tl.tensor:
    lanes = tl.arange(0, BLOCK_K)[None, :]
    w = tl.load(row + lanes, lanes < HIDDEN, 0.0)  # It is on its way while the kernel before still runs.
    await_inputs(EARLY)
    total = tl.zeros([1, BLOCK_K], tl.float32)
    for first in tl.static_range(0, HIDDEN, BLOCK_K):
        if first:
            w = tl.load(row + first + lanes, first + lanes < HIDDEN, 0.0)
        total += w.to(tl.float32) * tl.load(x + first + lanes, first + lanes < HIDDEN, 0.0).to(tl.float32)
    return tl.sum(total, 1, keep_dims=True)


@triton.jit
def _many_logits(
    x: tl.tensor, rows: tl.tensor, HIDDEN: tl.constexpr, BLOCK_K: tl.constexpr, EARLY: tl.constexpr
) -> tl.tensor:
    await_inputs(EARLY)
    total = tl.zeros([x.shape[0], rows.shape[0]], tl.float32)
    for first in range(0, HIDDEN, BLOCK_K):
        columns = first + tl.arange(0, BLOCK_K)[None, :]
        part, w = tl.load(x + columns, columns < HIDDEN, 0.0), tl.load(rows + columns, columns < HIDDEN, 0.0)
        rounded = w.to(part.dtype)
        total = tl.dot(part, tl.trans(rounded), total, input_precision="ieee")
        if w.dtype.primitive_bitwidth > part.dtype.primitive_bitwidth:  # Far faster than a product in float32.
            total = tl.dot(part, tl.trans((w - rounded.to(w.dtype)).to(part.dtype)), total)
    return total


@triton.jit
def _scores(logits: tl.tensor, ROUTING: tl.constexpr) -> tl.tensor:
    if ROUTING.scores == "softmax":
        scores = tl.exp(logits - tl.max(logits, 1, keep_dims=True))
        scores /= tl.sum(scores, 1, keep_dims=True)
    else:
        scores = tl.sigmoid(logits)
    return scores


@triton.jit
def _in_kept_group(merits: tl.tensor, ROUTING: tl.constexpr) -> tl.tensor:
    """From [tokens, groups, experts of a group] to [tokens, experts]."""
    best = tl.max(merits, 2)
    if ROUTING.group_best == 2:
        is_best = merits == best[:, :, None]
        best += tl.where(tl.sum(is_best.to(tl.int32), 2) > 1, best, tl.max(tl.where(is_best, -float("inf"), merits), 2))
    ranks = _ranks(best, tl.arange(0, best.shape[1])[None, :] < ROUTING.groups, ROUTING.kept_groups)
    return (
        tl.broadcast_to(ranks[:, :, None], merits.shape).reshape(merits.shape[0], merits.shape[1] * merits.shape[2])
        < ROUTING.kept_groups
    )


@triton.jit
def _ranks(merits: tl.tensor, allowed: tl.tensor, BEST: tl.constexpr) -> tl.tensor:
    """In each line, 0 to BEST - 1 at the best places that are allowed, and BEST at the rest.

    Floats are compared as integers, among which a NaN has a place too, and whose largest a warp finds in one step.
    """
    bits, places = merits.to(tl.int32, bitcast=True), tl.arange(0, merits.shape[1])[None, :]
    keys = tl.where(allowed, tl.maximum(bits ^ (bits >> 31 & 0x7FFFFFFF), BARRED + 1), BARRED)
    ranks = tl.full(merits.shape, BEST, tl.int32)
    for rank in range(BEST):
        is_best = keys == tl.max(keys, 1, keep_dims=True)
        won = places == tl.min(tl.where(is_best, places, merits.shape[1]), 1, keep_dims=True)
        keys, ranks = tl.where(won, BARRED, keys), tl.where(won, rank, ranks)
    return ranks
