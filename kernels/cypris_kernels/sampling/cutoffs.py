"""Filters that follow from a line's summary. Each gives the lowest score that it keeps, and XTC the highest."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from cypris_kernels.sampling.lines import Summary


def top_a_reference(summary: Summary, a: float) -> float:
    """Drops probabilities below `a` times the square of the largest."""
    return summary.peak + math.log(a) + (summary.peak - summary.log_total)


@triton.jit
def top_a(peak: tl.tensor, log_total: tl.tensor, a: tl.tensor) -> tl.tensor:
    return peak + tl.log(a) + (peak - log_total)


def epsilon_reference(summary: Summary, probability: float) -> float:
    return summary.log_total + math.log(probability)


@triton.jit
def epsilon(log_total: tl.tensor, probability: tl.tensor) -> tl.tensor:
    return log_total + tl.log(probability)


def eta_reference(summary: Summary, probability: float) -> float:
    """Like epsilon, but drops less where the entropy is high."""
    return summary.log_total + min(math.log(probability), math.log(probability) / 2 - summary.entropy)


@triton.jit
def eta(log_total: tl.tensor, entropy: tl.tensor, probability: tl.tensor) -> tl.tensor:
    return log_total + tl.minimum(tl.log(probability), tl.log(probability) / 2 - entropy)


def nsigma_reference(summary: Summary, n: float) -> float:
    return summary.peak - n * summary.deviation


@triton.jit
def nsigma(peak: tl.tensor, deviation: tl.tensor, n: tl.tensor) -> tl.tensor:
    return peak - n * deviation


def mirostat_reference(summary: Summary, mu: float) -> float:
    """Drops tokens whose surprise is more than `mu` bits."""
    return summary.log_total - mu * math.log(2)


@triton.jit
def mirostat(log_total: tl.tensor, mu: tl.tensor) -> tl.tensor:
    return log_total - mu * tl.log(2.0)


def xtc_reference(line: Tensor, summary: Summary, threshold: float) -> float:
    """Of the tokens whose probability reaches the threshold, only the least likely stays."""
    bound = summary.log_total + (math.log(threshold) if threshold else -math.inf)
    return float(torch.where((line >= bound) & (line > -torch.inf), line, torch.inf).min())


@triton.jit
def xtc(
    line: tl.tensor, log_total: tl.tensor, threshold: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    bound, least = log_total + tl.log(threshold), tl.full([BLOCK], float("inf"), tl.float32)
    for first in range(0, VOCAB, BLOCK):
        tokens = first + tl.arange(0, BLOCK)
        x = tl.load(line + tokens, tokens < VOCAB, float("-inf"))
        least = tl.where((x >= bound) & (x > float("-inf")), tl.minimum(least, x), least)
    return tl.min(least)
