"""Top-k, then top-p, then min-p. Each keeps the scores from some cut-off up, ties included.

The kernel does not sort. It gathers the scores above a cheap lower bound, which are usually few, and
bisects on their bit patterns for the exact cut-off.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from cypris_kernels import card
from cypris_kernels.card import await_inputs

BLOCK = 4096
SEARCH_BLOCK = 1024
WARPS = 16


def truncate(scores: Tensor, rows: Tensor, settings: Tensor) -> None:
    """Set dropped scores to -inf. settings is [rows, 3] float32: top_k (0 is off), top_p and min_p."""
    (truncate_triton if scores.is_cuda else truncate_reference)(scores, rows, settings)


def truncate_reference(scores: Tensor, rows: Tensor, settings: Tensor) -> None:
    for line, (top_k, top_p, min_p) in zip(scores, settings[rows].tolist(), strict=True):
        if top_k:
            line[line < line.topk(int(top_k)).values[-1]] = -torch.inf
        if top_p < 1:
            ranked = line[line != -torch.inf].sort(descending=True).values
            short = int((ranked.double().softmax(0).cumsum(0) < top_p).sum())
            line[line < (ranked[short] if short < len(ranked) else -torch.inf)] = -torch.inf
        if min_p:
            line[(line - line.max()).exp() < min_p] = -torch.inf


def truncate_triton(scores: Tensor, rows: Tensor, settings: Tensor) -> None:
    samples, vocab = scores.shape
    _truncate[(samples,)](
        scores,
        torch.empty_like(scores),
        rows,
        settings,
        vocab,
        BLOCK,
        SEARCH_BLOCK,
        num_warps=WARPS,
        **card.early_launch(),
    )


@triton.jit
def _truncate(
    scores: tl.tensor,
    scratch: tl.tensor,
    rows: tl.tensor,
    settings: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    SEARCH_BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    row = tl.load(rows + tl.program_id(0))
    top_k, top_p, min_p = tl.load(settings + 3 * row), tl.load(settings + 3 * row + 1), tl.load(settings + 3 * row + 2)
    await_inputs(EARLY)
    if (top_k == 0) & (top_p >= 1) & (min_p == 0):
        return
    start = tl.program_id(0).to(tl.int64) * VOCAB
    truncate_line(scores + start, scratch + start, top_k, top_p, min_p, VOCAB, BLOCK, SEARCH_BLOCK)


@triton.jit
def truncate_line(
    line: tl.tensor,
    candidates: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    min_p: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    SEARCH_BLOCK: tl.constexpr,
) -> None:
    lanes = tl.arange(0, BLOCK)
    lane_peaks = tl.full([BLOCK], float("-inf"), tl.float32)
    for first in tl.range(0, VOCAB, BLOCK, loop_unroll_factor=4):
        lane_peaks = tl.maximum(lane_peaks, tl.load(line + first + lanes, first + lanes < VOCAB, float("-inf")))
    peak = tl.max(lane_peaks)
    cutoff = peak + tl.log(min_p)

    if top_k > 0:
        # At least k scores reach the k-th largest of the lanes' maxima.
        tl.store(candidates + lanes, lane_peaks, lanes < VOCAB)
        tl.debug_barrier()
        bound = bisect(candidates, min(BLOCK, VOCAB), peak, top_k, False, BLOCK)
        count = gather(candidates, line, bound, VOCAB, BLOCK)
        kth = bisect(candidates, count, peak, top_k, False, SEARCH_BLOCK)
        cutoff = tl.maximum(cutoff, kth)
        if top_p < 1:
            mass = _weigh(candidates, count, peak, kth, True, SEARCH_BLOCK)
            cutoff = tl.maximum(cutoff, bisect(candidates, count, peak, top_p * mass, True, SEARCH_BLOCK))
    elif top_p < 1:
        # All scores below this bound together hold less than the mass that top-p drops.
        mass = _weigh(line, VOCAB, peak, float("-inf"), True, BLOCK)
        bound = tl.minimum(peak + tl.log((1 - top_p) * mass / VOCAB) - 0.01, peak)
        count = gather(candidates, line, tl.maximum(bound, cutoff), VOCAB, BLOCK)
        cutoff = tl.maximum(cutoff, bisect(candidates, count, peak, top_p * mass, True, BLOCK))

    cutoff = tl.minimum(cutoff, peak)
    for first in tl.range(0, VOCAB, BLOCK, loop_unroll_factor=4):
        x = tl.load(line + first + lanes, first + lanes < VOCAB)
        tl.store(line + first + lanes, tl.where(x < cutoff, float("-inf"), x), first + lanes < VOCAB)


@triton.jit
def gather(out: tl.tensor, line: tl.tensor, bound: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """Pack the scores from `bound` up into `out`, and count them."""
    count = 0
    for first in tl.range(0, VOCAB, BLOCK, num_stages=3):
        tokens = first + tl.arange(0, BLOCK)
        x = tl.load(line + tokens, tokens < VOCAB, float("-inf"))
        kept = (x >= bound) & (tokens < VOCAB)
        tl.store(out + count + tl.cumsum(kept.to(tl.int32)) - 1, x, kept)
        count += tl.sum(kept.to(tl.int32))
    tl.debug_barrier()
    return count


@triton.jit
def _weigh(
    values: tl.tensor,
    count: tl.tensor,
    peak: tl.tensor,
    pivot: tl.tensor,
    BY_MASS: tl.constexpr,
    BLOCK: tl.constexpr,
    centre: tl.tensor = None,
) -> tl.tensor:
    """The number of values from `pivot` up, or their softmax mass relative to the peak's.

    With a centre, the pivot is compared with minus each value's distance from that.
    """
    total = tl.zeros([BLOCK], tl.float32)
    for first in range(0, count, BLOCK):
        index = first + tl.arange(0, BLOCK)
        x = tl.load(values + index, index < count, float("nan"))
        key = x if centre is None else -tl.abs(x - centre)
        total += tl.where(key >= pivot, tl.exp(x - peak) if BY_MASS else 1.0, 0.0)
    return tl.sum(total)


@triton.jit
def bisect(
    values: tl.tensor,
    count: tl.tensor,
    peak: tl.tensor,
    target: tl.tensor,
    BY_MASS: tl.constexpr,
    BLOCK: tl.constexpr,
    centre: tl.tensor = None,
) -> tl.tensor:
    """The largest pivot whose weight reaches `target`, or -inf. It is built bit by bit, from the sign down."""
    key = tl.full([], -(2**31), tl.int32)
    bit, best = tl.full([], 2**31, tl.uint32), float("-inf")
    for _ in range(32):
        trial, bit = key ^ bit.to(tl.int32, bitcast=True), bit >> 1
        # Floats order like their bits as signed integers, once the negative ones' other bits are inverted.
        pivot = tl.where(trial < 0, trial ^ 0x7FFFFFFF, trial).to(tl.float32, bitcast=True)
        if _weigh(values, count, peak, pivot, BY_MASS, BLOCK, centre) >= target:
            key, best = trial, pivot
    return best
