"""Typical sampling keeps the tokens whose surprise is nearest to the entropy: a range of scores.

It takes them while their mass stays below the share, and always the nearest. Ties stay or go together.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from cypris_kernels.sampling.lines import Summary
from cypris_kernels.sampling.truncate import bisect, gather


def typical_reference(line: Tensor, summary: Summary, share: float) -> tuple[float, float]:
    scores = line[line != -torch.inf].double()
    distances, order = (scores - summary.log_total + summary.entropy).abs().sort()
    scores = scores[order]
    short = int(((scores - summary.log_total).exp().cumsum(0) < share).sum())
    too_far = distances[short] if short < len(scores) else torch.inf
    kept = scores[(distances < too_far) | (distances == distances[0])]
    return float(kept.min()), float(kept.max())


@triton.jit
def typical(
    line: tl.tensor,
    candidates: tl.tensor,
    peak: tl.tensor,
    log_total: tl.tensor,
    entropy: tl.tensor,
    share: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    # The scores from the first bound up hold the share, and all below the second are further away than the peak.
    centre = log_total - entropy
    bound = tl.minimum(log_total + tl.log((1 - share) / VOCAB), centre - tl.abs(peak - centre)) - 0.01
    count = gather(candidates, line, tl.minimum(bound, peak), VOCAB, BLOCK)
    too_far = -bisect(candidates, count, log_total, share, True, BLOCK, centre)

    far = tl.full([BLOCK], float("inf"), tl.float32)
    nearest, lows, highs = far, far, -far
    for first in range(0, count, BLOCK):
        index = first + tl.arange(0, BLOCK)
        nearest = tl.minimum(nearest, tl.abs(tl.load(candidates + index, index < count, float("inf")) - centre))
    least = tl.min(nearest)
    for first in range(0, count, BLOCK):
        index = first + tl.arange(0, BLOCK)
        x = tl.load(candidates + index, index < count, float("inf"))
        kept = (tl.abs(x - centre) < too_far) | (tl.abs(x - centre) == least)
        lows, highs = tl.where(kept, tl.minimum(lows, x), lows), tl.where(kept, tl.maximum(highs, x), highs)
    return tl.min(lows), tl.max(highs)
