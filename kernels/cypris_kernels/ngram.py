"""Drafts by lookup: what followed the latest earlier occurrence of a row's last tokens."""

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from cypris_kernels import card
from cypris_kernels.card import await_inputs

BLOCK = 512
MOST_PARTS = 128  # Programs that share the search of one line.
PROGRAMS = 2048
# A match is one number, its length and then its last position, so the greatest is the longest and then the latest.
POSITION_BITS = tl.constexpr(24)


def look_up_drafts(
    tokens: Tensor, lengths: Tensor, rows: Tensor, counts: Tensor, shortest: int, longest: int, most: int
) -> None:
    """Write `counts[line]` drafts, at most `most`, after the known tokens of each line's row.

    tokens is [all rows, positions], lengths [all rows], and rows and counts [lines], all int32. A row's known tokens
    are `tokens[row, : lengths[row] + 1]`. Of their suffixes of `shortest` to `longest` tokens, the longest that also
    ends earlier decides: the drafts are what follows its latest such occurrence, repeated if that is too little. With
    no match, they repeat the last token. Drafts past the end of the row are dropped.
    """
    look_up = look_up_drafts_triton if tokens.is_cuda else look_up_drafts_cpu
    look_up(tokens, lengths, rows, counts, shortest, longest, most)


def look_up_drafts_cpu(
    tokens: Tensor, lengths: Tensor, rows: Tensor, counts: Tensor, shortest: int, longest: int, most: int
) -> None:
    table, lasts = tokens.numpy(), lengths.numpy()
    for row, count in zip(rows.tolist(), counts.tolist(), strict=True):
        if count:
            known = table[row, : lasts[row] + 1]
            drafts = table[row, len(known) : len(known) + min(count, most)]
            following = known[_end_of_match(known, shortest, longest) + 1 :]
            following.take(np.arange(len(drafts)), mode="wrap", out=drafts)


def _end_of_match(known: NDArray[np.int32], shortest: int, longest: int) -> int:
    """With no match, the position before the last, since the last token follows that."""
    last = len(known) - 1
    found = last - 1
    ends = (known[:last] == known[last]).nonzero()[0]
    for length in range(1, longest + 1):  # `ends` are the last positions of the matches of this length.
        if not len(ends):
            break
        if length >= shortest:
            found = int(ends[-1])
            if len(ends) == 1:
                break
        if ends[0] < length:
            ends = ends[1:]
        ends = ends[known[ends - length] == known[last - length]]
    return found


def look_up_drafts_triton(
    tokens: Tensor, lengths: Tensor, rows: Tensor, counts: Tensor, shortest: int, longest: int, most: int
) -> None:
    lines, positions = len(rows), tokens.shape[1]
    parts = min(triton.cdiv(positions, BLOCK), triton.cdiv(PROGRAMS, lines), MOST_PARTS)
    matches = torch.empty(lines, MOST_PARTS, dtype=torch.int32, device=tokens.device)
    shared, options = (matches, tokens, lengths, rows, counts, tokens.stride(0)), card.early_launch()
    _find_matches[lines, parts](*shared, longest, MOST_PARTS, BLOCK, **options)
    width = triton.next_power_of_2(most)
    _copy_drafts[(lines,)](*shared, positions, parts, shortest, MOST_PARTS, width, num_warps=1, **options)


@triton.jit(do_not_specialize=["row_stride"], do_not_specialize_on_alignment=["tokens", "lengths", "rows", "counts"])
def _find_matches(
    matches: tl.tensor,
    tokens: tl.tensor,
    lengths: tl.tensor,
    rows: tl.tensor,
    counts: tl.tensor,
    row_stride: int,
    LONGEST: tl.constexpr,
    MOST_PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    line, part = tl.program_id(0), tl.program_id(1)
    await_inputs(EARLY)
    row, count = tl.load(rows + line), tl.load(counts + line)
    last = tl.load(lengths + row, count > 0, 0)
    known = tokens + row.to(tl.int64) * row_stride
    best = tl.zeros([BLOCK], tl.int32)
    for first in range(part * BLOCK, last, tl.num_programs(1) * BLOCK):
        ends = first + tl.arange(0, BLOCK)
        inside = ends < last
        matching, length = inside, tl.zeros([BLOCK], tl.int32)
        for back in range(LONGEST):  # No load depends on another, so they overlap.
            wanted = tl.load(known + last - back, back <= last, -2)
            matching &= tl.load(known + ends - back, inside & (back <= ends), -1) == wanted
            length += matching.to(tl.int32)
        best = tl.maximum(best, length << POSITION_BITS | ends)
    tl.store(matches + line * MOST_PARTS + part, tl.max(best))


@triton.jit(
    do_not_specialize=["row_stride", "positions", "parts"],
    do_not_specialize_on_alignment=["tokens", "lengths", "rows", "counts"],
)
def _copy_drafts(
    matches: tl.tensor,
    tokens: tl.tensor,
    lengths: tl.tensor,
    rows: tl.tensor,
    counts: tl.tensor,
    row_stride: int,
    positions: int,
    parts: int,
    SHORTEST: tl.constexpr,
    MOST_PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    line, part, draft = tl.program_id(0), tl.arange(0, MOST_PARTS), tl.arange(0, WIDTH)
    await_inputs(EARLY)
    row, count = tl.load(rows + line), tl.load(counts + line)
    best = tl.max(tl.load(matches + line * MOST_PARTS + part, part < parts, 0))
    last = tl.load(lengths + row, count > 0, 0)
    known = tokens + row.to(tl.int64) * row_stride
    length = best >> POSITION_BITS
    end = tl.where(length >= SHORTEST, best - (length << POSITION_BITS), last - 1)
    wanted = (draft < count) & (last + 1 + draft < positions)
    tl.store(known + last + 1 + draft, tl.load(known + end + 1 + draft % (last - end), wanted), wanted)
