"""Tokens that cannot be picked: a set that holds throughout, and bans that hold at some positions or after some tokens.

A banned score gets -inf added, which keeps a NaN.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from cypris_kernels.sampling.lines import fill

# A ban has a line of `targets` for each token that it bans: token, first position, end position, ban. It has a line
# of `conditions` for each token that must come before: token, ban * DISTANCES + its distance from the new token.
TARGET_FIELDS, CONDITION_FIELDS, DISTANCES = tl.constexpr(4), tl.constexpr(2), tl.constexpr(2**16)


def contains_reference(bits: Tensor, tokens: Tensor) -> Tensor:
    """A set of tokens is int32 words, lowest bit first."""
    return (bits[tokens >> 5] >> (tokens & 31)) & 1 == 1


@triton.jit
def contains(bits: tl.tensor, tokens: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    return (tl.load(bits + (tokens >> 5), wanted, 0) >> (tokens & 31)) & 1 == 1


def mask_reference(line: Tensor, bits: Tensor) -> None:
    line += torch.where(contains_reference(bits, torch.arange(len(line), device=line.device)), -torch.inf, 0)


@triton.jit
def mask(line: tl.tensor, bits: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr) -> None:
    for first in range(0, VOCAB, BLOCK):
        tokens = first + tl.arange(0, BLOCK)
        x, banned = tl.load(line + tokens, tokens < VOCAB), contains(bits, tokens, tokens < VOCAB)
        tl.store(line + tokens, x + tl.where(banned, float("-inf"), 0.0), tokens < VOCAB)


def ban_reference(line: Tensor, history: Tensor, targets: Tensor, conditions: Tensor) -> None:
    """A ban's first position is no less than its longest distance."""
    expected, keys = conditions.T
    unmet = keys[history[(len(history) - keys % DISTANCES.value).clamp(min=0)] != expected] // DISTANCES.value
    tokens, starts, ends, bans = targets.T
    line[tokens[(starts <= len(history)) & (len(history) < ends) & ~torch.isin(bans, unmet)]] -= torch.inf


@triton.jit
def ban(
    line: tl.tensor,
    unmet: tl.tensor,
    history: tl.tensor,
    length: tl.tensor,
    targets: tl.tensor,
    target_count: tl.tensor,
    conditions: tl.tensor,
    condition_count: tl.tensor,
    MOST_BANS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    fill(unmet, 0, MOST_BANS, BLOCK)
    for first in range(0, condition_count, BLOCK):
        index = first + tl.arange(0, BLOCK)
        fields, used = conditions + CONDITION_FIELDS * index, index < condition_count
        expected, key = tl.load(fields, used, 0), tl.load(fields + 1, used, 1)
        actual = tl.load(history + tl.maximum(length - key % DISTANCES, 0))
        tl.store(unmet + key // DISTANCES, 1, used & (actual != expected))
    tl.debug_barrier()
    for first in range(0, target_count, BLOCK):
        index = first + tl.arange(0, BLOCK)
        fields, used = targets + TARGET_FIELDS * index, index < target_count
        holds = used & (tl.load(fields + 1, used) <= length) & (length < tl.load(fields + 2, used))
        holds &= tl.load(unmet + tl.load(fields + 3, used, 0)) == 0
        scores = line + tl.load(fields, used, 0)
        tl.store(scores, tl.load(scores, holds) + float("-inf"), holds)
