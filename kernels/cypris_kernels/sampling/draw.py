"""A draw from the cumulative distribution in the order of the tokens, for skew and mirostat.

It leaves only the drawn token in the line, for `pick` to find.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from cypris_kernels.sampling.lines import Summary, fill

LARGEST_SKEW = tl.constexpr(80.0)  # Its exponential is finite.


def draw_reference(line: Tensor, summary: Summary, uniform: float, skew: float) -> float:
    """Raises the distribution to the power of e^skew. Returns the token's surprise in bits, without the skew."""
    probabilities = (line.double() - summary.log_total).exp()
    (possible,) = probabilities.nonzero(as_tuple=True)
    target = uniform ** math.exp(min(-skew, LARGEST_SKEW.value))
    token = possible[(probabilities[possible].cumsum(0) <= target).sum().clamp(max=len(possible) - 1)]
    line.fill_(-torch.inf)[token] = 0
    return -math.log2(probabilities[token])


@triton.jit
def draw(
    line: tl.tensor,
    log_total: tl.tensor,
    uniform: tl.tensor,
    skew: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    target = tl.exp(tl.log(uniform) * tl.exp(tl.minimum(-skew, LARGEST_SKEW)))
    lanes, first, before = tl.arange(0, BLOCK), 0, 0.0
    block, rest = 0, target
    while (first < VOCAB) & (before <= target):
        mass = tl.sum(tl.exp(tl.load(line + first + lanes, first + lanes < VOCAB, float("-inf")) - log_total))
        if mass > 0:
            block, rest = first, target - before
        first, before = first + BLOCK, before + mass

    tokens = block + lanes
    probabilities = tl.exp(tl.load(line + tokens, tokens < VOCAB, float("-inf")) - log_total)
    last = tl.max(tl.where(probabilities > 0, tokens, 0))  # Rounding may put the target beyond it.
    token = tl.min(tl.where((probabilities > 0) & (tl.cumsum(probabilities) > rest), tokens, last))
    surprise = (log_total - tl.load(line + token)) / tl.log(2.0)
    tl.debug_barrier()
    fill(line, float("-inf"), VOCAB, BLOCK)
    tl.store(line + token, 0.0)
    return surprise
