"""The repetition, presence and frequency penalties, and then the temperature."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from cypris_kernels import card
from cypris_kernels.card import await_inputs

# A row's `seen` entry for a token is IN_PROMPT if the prompt has it, plus IN_OUTPUT for each time it was sampled.
IN_PROMPT, IN_OUTPUT = 1, 2
PER_REPEAT = tl.constexpr(IN_OUTPUT)
BLOCK = 8192


def penalize_and_scale(scores: Tensor, rows: Tensor, settings: Tensor, seen: Tensor) -> None:
    """settings is [rows, 4] float32: repetition, presence, frequency, divisor. seen is [rows, vocabulary] int32."""
    (penalize_and_scale_triton if scores.is_cuda else penalize_and_scale_reference)(scores, rows, settings, seen)


def penalize_and_scale_reference(scores: Tensor, rows: Tensor, settings: Tensor, seen: Tensor) -> None:
    repetition, presence, frequency, divisor = settings[rows].split(1, dim=1)
    if ((repetition != 1) | (presence != 0) | (frequency != 0)).any():
        marks = seen[rows]
        repeats = marks // IN_OUTPUT
        scores.copy_(torch.where(marks > 0, torch.where(scores > 0, scores / repetition, scores * repetition), scores))
        scores -= presence * (repeats > 0) + frequency * repeats
    scores /= divisor


def penalize_and_scale_triton(scores: Tensor, rows: Tensor, settings: Tensor, seen: Tensor) -> None:
    samples, vocab = scores.shape
    _penalize_and_scale[(samples, triton.cdiv(vocab, BLOCK))](
        scores, rows, settings, seen, vocab, BLOCK, num_warps=8, **card.early_launch()
    )


@triton.jit
def _penalize_and_scale(
    scores: tl.tensor,
    rows: tl.tensor,
    settings: tl.tensor,
    seen: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    row = tl.load(rows + tl.program_id(0)).to(tl.int64)
    repetition, presence = tl.load(settings + 4 * row), tl.load(settings + 4 * row + 1)
    frequency, divisor = tl.load(settings + 4 * row + 2), tl.load(settings + 4 * row + 3)
    await_inputs(EARLY)
    tokens = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    line = scores + tl.program_id(0).to(tl.int64) * VOCAB
    penalize_block(line, seen + row * VOCAB, tokens, repetition, presence, frequency, divisor, VOCAB)


@triton.jit
def penalize_block(
    line: tl.tensor,
    seen: tl.tensor,
    tokens: tl.tensor,
    repetition: tl.tensor,
    presence: tl.tensor,
    frequency: tl.tensor,
    divisor: tl.tensor,
    VOCAB: tl.constexpr,
) -> None:
    targets, inside = line + tokens, tokens < VOCAB
    if (repetition != 1) | (presence != 0) | (frequency != 0):
        x, marks = tl.load(targets, inside), tl.load(seen + tokens, inside)
        repeats = marks // PER_REPEAT
        x = tl.where(marks > 0, tl.where(x > 0, x / repetition, x * repetition), x)
        tl.store(targets, (x - tl.where(repeats > 0, presence, 0.0) - frequency * repeats) / divisor, inside)
    elif divisor != 1:
        tl.store(targets, tl.load(targets, inside) / divisor, inside)
