"""For many tokens, pairs are put in the order of their experts and cut into tiles; and afterwards summed by token.

A pair's place in that order is its "line". The grouped products' results have one for each pair.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from cypris_kernels import card
from cypris_kernels.card import await_inputs
from cypris_kernels.linear.epilogue import arrivals_on

SORTED_AT_ONCE = 1024  # Tokens.
SUMMED_AT_ONCE = 1024
BAND = 8  # Tiles that are taken together, so that those of one expert share its weights in the L2 cache.


class Groups(NamedTuple):
    """All are int32. The order of the experts' runs of tiles varies, and nothing else does."""

    lines: Tensor  # [tokens, chosen]. Where a token repeats an expert, those pairs share a line, and one is unused.
    tokens: Tensor  # [pairs]: each line's.
    tiles: Tensor  # [most, 3]: an expert, the tile's first line, and how many of the expert's are left from there.
    used: Tensor  # [1]: of `tiles`.


def sort_into_tiles(chosen: Tensor, count: int, height: int) -> Groups:
    (tokens, each), pairs, new = chosen.shape, chosen.numel(), chosen.new_empty
    most = min(pairs, (pairs + count * (height - 1)) // height, count * triton.cdiv(tokens, height))
    groups = Groups(new(tokens, each), new(pairs), new(BAND * triton.cdiv(most, BAND), 3), new(1))
    _sort[(count,)](
        groups,
        arrivals_on(chosen.device),
        chosen,
        tokens,
        height,
        each,
        triton.next_power_of_2(each),
        SORTED_AT_ONCE,
        num_warps=8,
        **card.early_launch(),
    )
    return groups


@triton.jit(do_not_specialize=["tokens", "height"])
def _sort(
    groups: Groups,
    arrivals: tl.tensor,
    chosen: tl.tensor,
    tokens: int,
    height: int,
    CHOSEN: tl.constexpr,
    RANKS: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_inputs(EARLY)
    expert, experts, ranks = tl.program_id(0), tl.num_programs(0), tl.arange(0, RANKS)[None, :]
    earlier = tl.zeros([BLOCK * RANKS], tl.int32)
    for first in range(0, tokens * CHOSEN, BLOCK * RANKS):
        pair = first + tl.arange(0, BLOCK * RANKS)
        earlier += tl.load(chosen + pair, pair < tokens * CHOSEN, experts) < expert
    start, found = tl.sum(earlier), 0
    for first in range(0, tokens, BLOCK):
        token = first + tl.arange(0, BLOCK)
        pairs = token[:, None] * CHOSEN + ranks
        own = tl.load(chosen + pairs, (token[:, None] < tokens) & (ranks < CHOSEN), -1) == expert
        present = tl.max(own.to(tl.int32), 1)
        line = start + found + tl.cumsum(present, 0) - 1
        tl.store(groups.tokens + line, token, present > 0)
        tl.store(groups.lines + pairs, line[:, None], own)
        found += tl.sum(present)

    # One counter holds both the tiles that are taken, times `experts`, and the programs that have taken theirs.
    needed = tl.cdiv(found, height)
    before = tl.atomic_add(arrivals, needed * experts + 1, sem="relaxed")
    if before % experts == experts - 1:
        tl.store(arrivals, 0)
        tl.store(groups.used, before // experts + needed)
    for index in range(needed):
        tile = groups.tiles + 3 * (before // experts + index)
        tl.store(tile, expert)
        tl.store(tile + 1, start + index * height)
        tl.store(tile + 2, found - index * height)


@triton.jit
def read_tile(groups: Groups, index: tl.tensor) -> tl.tuple:
    tile = groups.tiles + 3 * index
    return tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)


def sum_pairs(results: Tensor, groups: Groups, weights: Tensor, addend: Tensor | None) -> Tensor:
    (tokens, each), hidden = weights.shape, results.shape[1]
    out = results.new_empty(tokens, hidden)
    _sum_pairs[(tokens, triton.cdiv(hidden, SUMMED_AT_ONCE))](
        out, results, groups.lines, weights, addend, each, hidden, SUMMED_AT_ONCE, **card.early_launch()
    )
    return out


@triton.jit
def _sum_pairs(
    out: tl.tensor,
    results: tl.tensor,
    lines: tl.tensor,
    weights: tl.tensor,
    addend: tl.tensor,  # Or None.
    CHOSEN: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_inputs(EARLY)
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, total = columns < HIDDEN, tl.zeros([BLOCK], tl.float32)
    for rank in tl.static_range(CHOSEN):
        pair = token * CHOSEN + rank
        result = tl.load(results + tl.load(lines + pair).to(tl.int64) * HIDDEN + columns, inside)
        total += tl.load(weights + pair) * result.to(tl.float32)
    if addend is not None:
        total += tl.load(addend + token * HIDDEN + columns, inside).to(tl.float32)
    tl.store(out + token * HIDDEN + columns, total, inside)
