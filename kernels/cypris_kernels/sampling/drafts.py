"""Puts picked tokens into their rows, where there are drafts.

A row with k drafts has k + 1 adjacent lines, which are 0 to k ahead. Each picks what it would pick in a step of its
own, so the picks are right up to the first that differs from its draft.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from cypris_kernels import card
from cypris_kernels.card import await_inputs
from cypris_kernels.sampling.history import IN_OUTPUT, History, drafts_before

REJECTED = -2  # In place of a pick that follows a wrong draft.


def accept(picked: Tensor, rows: Tensor, history: History, most_drafts: int) -> None:
    """A row's length grows by its right drafts. The pick after them follows, with 0 in place of NO_TOKEN."""
    (accept_triton if picked.is_cuda else accept_reference)(picked, rows, history, most_drafts)


def accept_reference(picked: Tensor, rows: Tensor, history: History, most_drafts: int) -> None:
    assert history.ahead is not None
    picks, firsts = picked.tolist(), [line for line, ahead in enumerate(history.ahead.tolist()) if not ahead]
    for first, end in zip(firsts, [*firsts[1:], len(picks)], strict=True):
        row, right = int(rows[first]), 0
        length = int(history.lengths[row])
        drafts = history.tokens[row, length : length + end - first - 1].tolist()
        while right < len(drafts) and drafts[right] == picks[first + right]:
            right += 1
        history.tokens[row, length + right] = last = max(picks[first + right], 0)
        for token in (*drafts[:right], last):
            history.seen[row, token] += IN_OUTPUT
        if right < len(drafts):
            picked[first + right + 1 : end] = REJECTED
        if right:
            history.lengths[row] += right


def accept_triton(picked: Tensor, rows: Tensor, history: History, most_drafts: int) -> None:
    _accept[(len(picked),)](
        picked,
        rows,
        **vars(history),
        tokens_stride=history.tokens.stride(0),
        VOCAB=history.seen.shape[1],
        LINES=triton.next_power_of_2(most_drafts + 1),
        IN_OUTPUT=IN_OUTPUT,
        REJECTED=REJECTED,
        num_warps=1,
        **card.early_launch(),
    )


@triton.jit(do_not_specialize=["tokens_stride"])
def _accept(
    picked: tl.tensor,
    rows: tl.tensor,
    tokens: tl.tensor,
    lengths: tl.tensor,
    seen: tl.tensor,
    ahead: tl.tensor,
    tokens_stride: int,
    VOCAB: tl.constexpr,
    LINES: tl.constexpr,
    IN_OUTPUT: tl.constexpr,
    REJECTED: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """The program of a row's first line does all of the row's work."""
    first, steps = tl.program_id(0), tl.arange(0, LINES)
    row, is_first = tl.load(rows + first).to(tl.int64), tl.load(ahead + first) == 0
    own = tl.load(ahead + first + steps, first + steps < tl.num_programs(0), -1) == steps
    drafts, length = tl.sum(own.to(tl.int32)) - 1, tl.load(lengths + row)
    await_inputs(EARLY)
    if is_first:
        places, picks = tokens + row * tokens_stride + length + steps, tl.load(picked + first + steps, own, 0)
        right = tl.min(tl.where(tl.load(places, steps < drafts, REJECTED) == picks, drafts, steps))
        tl.store(places, tl.maximum(picks, 0), steps == right)
        tl.atomic_add(seen + row * VOCAB + tl.maximum(picks, 0), IN_OUTPUT, steps <= right, sem="relaxed")
        tl.store(picked + first + steps, REJECTED, own & (steps > right))
        tl.store(lengths + row, length + right, right > 0)


def place(picked: Tensor, rows: Tensor, history: History) -> None:
    """Writes each line's token at its position, with 0 in place of NO_TOKEN, and changes nothing else."""
    (place_triton if picked.is_cuda else place_reference)(picked, rows, history)


def place_reference(picked: Tensor, rows: Tensor, history: History) -> None:
    history.tokens[rows, history.positions(rows)] = torch.clamp(picked, min=0)


def place_triton(picked: Tensor, rows: Tensor, history: History) -> None:
    tokens, lengths = history.tokens, history.lengths
    _place[(len(picked),)](
        picked, rows, tokens, lengths, history.ahead, tokens.stride(0), num_warps=1, **card.early_launch()
    )


@triton.jit(do_not_specialize=["tokens_stride"])
def _place(
    picked: tl.tensor,
    rows: tl.tensor,
    tokens: tl.tensor,
    lengths: tl.tensor,
    ahead: tl.tensor,
    tokens_stride: int,
    EARLY: tl.constexpr,
) -> None:
    sample = tl.program_id(0)
    row = tl.load(rows + sample).to(tl.int64)
    position = tl.load(lengths + row) + drafts_before(ahead, sample)
    await_inputs(EARLY)
    tl.store(tokens + row * tokens_stride + position, tl.maximum(tl.load(picked + sample), 0))
