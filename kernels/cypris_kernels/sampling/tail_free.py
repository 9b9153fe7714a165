"""Tail-free sampling cuts the sorted probabilities where their absolute second differences pass a share of their sum.

Masked tokens take part with probability 0, and ties with the last token stay. The kernel sorts only the scores near
the peak, and goes deeper for as long as the rest could move the cut.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from cypris_kernels.sampling.truncate import gather

# Distances below the peak. What lies beyond the last is lost in rounding.
FIRST_DEPTH, DEEPER, LAST_DEPTH = tl.constexpr(8.0), tl.constexpr(3.0), tl.constexpr(23.0)


def tail_free_reference(line: Tensor, share: float) -> float:
    """The lowest score that stays."""
    ranked = line[line != -torch.inf].sort(descending=True).values
    padded = torch.nn.functional.pad(ranked.double().softmax(0), (0, 2))[: len(line)]
    bends = padded.diff(n=2).abs()
    return float(ranked[min(int((bends.cumsum(0) <= share * bends.sum()).sum()), len(ranked) - 1)])


@triton.jit
def tail_free(
    line: tl.tensor,
    ranked: tl.tensor,
    peak: tl.tensor,
    unmasked: tl.tensor,
    share: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    SMALL_BLOCK: tl.constexpr,
) -> tl.tensor:
    depth, cutoff, settled = tl.full([], FIRST_DEPTH, tl.float32), peak, tl.full([], False, tl.int1)
    while not settled:
        count = gather(ranked, line, peak - depth, VOCAB, BLOCK)
        complete = (count == unmasked) | (depth >= LAST_DEPTH)
        if complete | (2 * count < unmasked):
            _sort(ranked, count, BLOCK)
            # Weights of at most w that were left out move any sum of bends by at most 5 w.
            cutoff, certain = _cut(ranked, count, peak, share, 10 * tl.exp(-depth), VOCAB, SMALL_BLOCK)
            settled, depth = certain | complete, depth + DEEPER
        else:  # Sorting all costs little more.
            depth = tl.full([], LAST_DEPTH, tl.float32)
        tl.debug_barrier()
    return cutoff


@triton.jit
def _cut(
    ranked: tl.tensor,
    count: tl.tensor,
    peak: tl.tensor,
    share: tl.tensor,
    doubt: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The cut-off, and whether it stays if the sums of bends and their target move by `doubt` against each other."""
    totals = tl.zeros([BLOCK], tl.float32)
    for first in range(0, count, BLOCK):
        totals += _bends(ranked, first + tl.arange(0, BLOCK), count, peak, VOCAB)
    target, cut, near, before = share * tl.sum(totals), 0, 0, 0.0
    for first in range(0, count, BLOCK):
        ranks = first + tl.arange(0, BLOCK)
        bends = _bends(ranked, ranks, count, peak, VOCAB)
        excess = tl.where(ranks < count, before + tl.cumsum(bends) - target, float("inf"))
        cut += tl.sum((excess <= 0).to(tl.int32))
        near += tl.sum((tl.abs(excess) < doubt).to(tl.int32))
        before += tl.sum(bends)
    return tl.load(ranked + tl.maximum(tl.minimum(cut, count - 1), 0)), near == 0


@triton.jit
def _bends(ranked: tl.tensor, ranks: tl.tensor, count: tl.tensor, peak: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    first = tl.exp(tl.load(ranked + ranks, ranks < count, float("-inf")) - peak)
    second = tl.exp(tl.load(ranked + ranks + 1, ranks + 1 < count, float("-inf")) - peak)
    third = tl.exp(tl.load(ranked + ranks + 2, ranks + 2 < count, float("-inf")) - peak)
    return tl.where(ranks + 2 < VOCAB, tl.abs((first - second) - (second - third)), 0.0)


@triton.jit
def _sort(values: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    """A bitonic network, largest first. All its comparisons point the same way, so it needs no padding."""
    run = 1
    while run < count:
        stride = run
        while stride > 0:
            flip = tl.where(stride == run, 2 * run - 1, stride)
            for first in range(0, (count + stride) // 2, BLOCK):
                pairs = first + tl.arange(0, BLOCK)
                left = pairs + (pairs & -stride)
                right = left ^ flip
                a, b = tl.load(values + left, right < count, 0.0), tl.load(values + right, right < count, 0.0)
                tl.store(values + left, b, a < b)
                tl.store(values + right, a, a < b)
            tl.debug_barrier()
            stride //= 2
        run *= 2
