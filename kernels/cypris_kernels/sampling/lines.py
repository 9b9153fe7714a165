"""What several samplers need to know of a line, and the way in which filters drop tokens from it."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor


class Summary(NamedTuple):
    peak: float
    log_total: float  # A score minus this is a log-probability. NaN if no token can be picked from the line.
    entropy: float
    unmasked: int
    deviation: float  # Of the unmasked scores.


def summarize_reference(line: Tensor) -> Summary:
    scores = line[line != -torch.inf].double()
    peak = float(line.max())
    weights = (scores - peak).exp()
    total = weights.sum()
    entropy, deviation = torch.special.entr(weights / total).sum(), scores.std() if len(scores) > 1 else 0
    return Summary(
        peak, peak + float(total.log()) if total else torch.nan, float(entropy), len(scores), float(deviation)
    )


@triton.jit
def summarize(line: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, ...]:
    lanes = tl.arange(0, BLOCK)
    peaks = tl.full([BLOCK], float("-inf"), tl.float32)
    for first in range(0, VOCAB, BLOCK):
        peaks = tl.maximum(peaks, tl.load(line + first + lanes, first + lanes < VOCAB, float("-inf")))
    peak = tl.max(peaks)

    zeros = tl.zeros([BLOCK], tl.float32)
    weights, weighted, counts, sums, squares = zeros, zeros, zeros, zeros, zeros
    for first in range(0, VOCAB, BLOCK):
        gap = tl.load(line + first + lanes, first + lanes < VOCAB, float("-inf")) - peak
        weight, live = tl.exp(gap), gap > float("-inf")
        gap = tl.where(live, gap, 0.0)
        weights += weight
        weighted += weight * gap
        counts += live.to(tl.float32)
        sums += gap
        squares += gap * gap
    total, count, gaps = tl.sum(weights), tl.sum(counts), tl.sum(sums)
    variance = tl.maximum(tl.sum(squares) - gaps * (gaps / count), 0.0) / tl.maximum(count - 1, 1.0)
    return peak, peak + tl.log(total), tl.log(total) - tl.sum(weighted) / total, count, tl.sqrt(variance)


def keep_between_reference(line: Tensor, low: float, high: float) -> None:
    line.masked_fill_((line < low) | (line > high), -torch.inf)


@triton.jit
def keep_between(line: tl.tensor, low: tl.tensor, high: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr) -> None:
    for first in range(0, VOCAB, BLOCK):
        tokens = first + tl.arange(0, BLOCK)
        x = tl.load(line + tokens, tokens < VOCAB)
        tl.store(line + tokens, tl.where((x < low) | (x > high), float("-inf"), x), tokens < VOCAB)


@triton.jit
def fill(line: tl.tensor, value: tl.constexpr, COUNT: tl.constexpr, BLOCK: tl.constexpr) -> None:
    for first in range(0, COUNT, BLOCK):
        index = first + tl.arange(0, BLOCK)
        tl.store(line + index, value, index < COUNT)
    tl.debug_barrier()
