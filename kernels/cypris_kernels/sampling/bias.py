"""Logit bias: a short list of tokens and what to add to each."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from cypris_kernels import card
from cypris_kernels.card import await_inputs


@dataclass(frozen=True)
class Biases:
    counts: Tensor  # [rows] int32
    tokens: Tensor  # [rows, capacity] int32, distinct within a row's count. The capacity is a power of two.
    amounts: Tensor  # [rows, capacity] float32


def add_bias(scores: Tensor, rows: Tensor, biases: Biases) -> None:
    (add_bias_triton if scores.is_cuda else add_bias_reference)(scores, rows, biases)


def add_bias_reference(scores: Tensor, rows: Tensor, biases: Biases) -> None:
    for line, row, count in zip(scores, rows.tolist(), biases.counts[rows].tolist(), strict=True):
        if count:
            line.index_add_(0, biases.tokens[row, :count], biases.amounts[row, :count])


def add_bias_triton(scores: Tensor, rows: Tensor, biases: Biases) -> None:
    samples, vocab = scores.shape
    _add_bias[(samples,)](
        scores, rows, biases.counts, biases.tokens, biases.amounts, vocab, biases.tokens.shape[1], **card.early_launch()
    )


@triton.jit
def _add_bias(
    scores: tl.tensor,
    rows: tl.tensor,
    counts: tl.tensor,
    tokens: tl.tensor,
    amounts: tl.tensor,
    VOCAB: tl.constexpr,
    CAPACITY: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    row = tl.load(rows + tl.program_id(0))
    entries = tl.arange(0, CAPACITY)
    used = entries < tl.load(counts + row)
    targets = scores + tl.program_id(0).to(tl.int64) * VOCAB + tl.load(tokens + row * CAPACITY + entries, used, 0)
    amount = tl.load(amounts + row * CAPACITY + entries, used)
    await_inputs(EARLY)
    tl.store(targets, tl.load(targets, used) + amount, used)
