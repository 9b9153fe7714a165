"""Samplers that reshape a line and drop nothing: dynamic temperature and smoothing."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from cypris_kernels.sampling.lines import Summary

COLDEST = tl.constexpr(0.01)
FURTHEST = tl.constexpr(1e12)  # From the old peak, after smoothing. It leaves later steps room before an overflow.
TINY = tl.constexpr(1e-30)


def dynamic_temperature_reference(summary: Summary, lowest: float, highest: float, exponent: float) -> float:
    """The temperature, which follows the entropy as a share of the most that the unmasked tokens could have."""
    share = min(max(summary.entropy / math.log(max(summary.unmasked, 2)), TINY.value), 1)
    return float(max(lowest + (highest - lowest) * share**exponent, COLDEST.value))


@triton.jit
def dynamic_temperature(
    entropy: tl.tensor, unmasked: tl.tensor, lowest: tl.tensor, highest: tl.tensor, exponent: tl.tensor
) -> tl.tensor:
    share = tl.minimum(tl.maximum(entropy / tl.log(tl.maximum(unmasked, 2.0)), TINY), 1.0)
    return tl.maximum(lowest + (highest - lowest) * tl.exp(exponent * tl.log(share)), COLDEST)


@triton.jit
def divide(line: tl.tensor, temperature: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr) -> None:
    for first in range(0, VOCAB, BLOCK):
        tokens = first + tl.arange(0, BLOCK)
        tl.store(line + tokens, tl.load(line + tokens, tokens < VOCAB) / temperature, tokens < VOCAB)


def smooth_reference(line: Tensor, peak: float, factor: float, curve: float) -> None:
    gap = line - peak
    bent = gap * gap * (factor * (curve - 1) / 2 * gap - factor * (3 - curve) / 2)
    line.copy_(torch.where(line > -torch.inf, peak + bent.clamp(-FURTHEST.value, FURTHEST.value), line))


@triton.jit
def smooth(
    line: tl.tensor, peak: tl.tensor, factor: tl.tensor, curve: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    for first in range(0, VOCAB, BLOCK):
        tokens = first + tl.arange(0, BLOCK)
        x = tl.load(line + tokens, tokens < VOCAB)
        gap = x - peak
        bent = gap * gap * (factor * (curve - 1) / 2 * gap - factor * (3 - curve) / 2)
        bent = tl.minimum(tl.maximum(bent, -FURTHEST), FURTHEST)
        tl.store(line + tokens, tl.where(x > float("-inf"), peak + bent, x), tokens < VOCAB)
