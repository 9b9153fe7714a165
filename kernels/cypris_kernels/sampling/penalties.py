"""The repetition, presence and frequency penalties, and then the temperature."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from cypris_kernels import card
from cypris_kernels.card import await_inputs
from cypris_kernels.sampling.history import IN_OUTPUT, History, drafts_before

PER_REPEAT = tl.constexpr(IN_OUTPUT)
BLOCK = 8192


def penalize_and_scale(scores: Tensor, rows: Tensor, settings: Tensor, history: History) -> None:
    """settings is [rows, 4] float32: repetition, presence, frequency, divisor."""
    (penalize_and_scale_triton if scores.is_cuda else penalize_and_scale_reference)(scores, rows, settings, history)


def penalize_and_scale_reference(scores: Tensor, rows: Tensor, settings: Tensor, history: History) -> None:
    for sample, (row, numbers) in enumerate(zip(rows.tolist(), settings[rows].tolist(), strict=True)):
        penalize_line_reference(scores[sample], history, row, sample, numbers)


def penalize_line_reference(line: Tensor, history: History, row: int, sample: int, settings: list[float]) -> None:
    repetition, presence, frequency, divisor = settings
    if (repetition, presence, frequency) != (1, 0, 0):
        marks = history.seen[row]
        if history.ahead is not None:
            drafts = history.tokens[row, history.lengths[row] :][: history.ahead[sample]]
            marks = marks.index_add(0, drafts, torch.full_like(drafts, IN_OUTPUT))
        repeats = marks // IN_OUTPUT
        line.copy_(torch.where(marks > 0, torch.where(line > 0, line / repetition, line * repetition), line))
        line -= presence * (repeats > 0) + frequency * repeats
    if divisor != 1:
        line /= divisor


def penalize_and_scale_triton(scores: Tensor, rows: Tensor, settings: Tensor, history: History) -> None:
    samples, vocab = scores.shape
    _penalize_and_scale[(samples, triton.cdiv(vocab, BLOCK))](
        scores,
        rows,
        settings,
        **vars(history),
        tokens_stride=history.tokens.stride(0),
        VOCAB=vocab,
        BLOCK=BLOCK,
        num_warps=8,
        **card.early_launch(),
    )


@triton.jit(do_not_specialize=["tokens_stride"])
def _penalize_and_scale(
    scores: tl.tensor,
    rows: tl.tensor,
    settings: tl.tensor,
    tokens: tl.tensor,
    lengths: tl.tensor,
    seen: tl.tensor,
    ahead: tl.tensor,
    tokens_stride: int,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    sample = tl.program_id(0).to(tl.int64)
    row = tl.load(rows + sample).to(tl.int64)
    repetition, presence = tl.load(settings + 4 * row), tl.load(settings + 4 * row + 1)
    frequency, divisor = tl.load(settings + 4 * row + 2), tl.load(settings + 4 * row + 3)
    drafts, count = tokens + row * tokens_stride + tl.load(lengths + row), drafts_before(ahead, sample)
    await_inputs(EARLY)
    line, block = scores + sample * VOCAB, tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    penalize_block(line, seen + row * VOCAB, drafts, count, block, repetition, presence, frequency, divisor, VOCAB)


@triton.jit
def penalize_block(
    line: tl.tensor,
    seen: tl.tensor,
    drafts: tl.tensor,
    draft_count: tl.tensor,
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
        for draft in range(draft_count):
            marks += tl.where(tokens == tl.load(drafts + draft), PER_REPEAT, 0)
        repeats = marks // PER_REPEAT
        x = tl.where(marks > 0, tl.where(x > 0, x / repetition, x * repetition), x)
        tl.store(targets, (x - tl.where(repeats > 0, presence, 0.0) - frequency * repeats) / divisor, inside)
    elif divisor != 1:
        tl.store(targets, tl.load(targets, inside) / divisor, inside)
