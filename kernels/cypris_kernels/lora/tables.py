"""What adapters do to the embedding table, and the rows that they have in place of the head's."""

import triton
import triton.language as tl
from torch import Tensor

from cypris_kernels import card
from cypris_kernels.card import await_inputs
from cypris_kernels.lora.slots import EMBEDDING, EMBEDDING_ROWS, HEAD_ROWS, Selection

BLOCK = 512  # Lanes of a row.
ROWS_AT_ONCE = 16


def adapt_embeddings_triton(out: Tensor, token_ids: Tensor, vocabulary: int, selection: Selection) -> None:
    (tokens, width), slots = out.shape, selection.slots
    extra = slots.token_ids.shape[2]
    _adapt_embeddings[(tokens, triton.cdiv(width, BLOCK))](
        out,
        token_ids,
        selection.token_slots,
        slots.weights,
        slots.directory,
        slots.token_ids,
        WIDTH=width,
        VOCABULARY=vocabulary,
        ROWS_ENTRY=EMBEDDING_ROWS,
        ENTRY=EMBEDDING,
        IDS=triton.next_power_of_2(max(1, extra)),
        EXTRA=extra,
        BLOCK=BLOCK,
        **slots.strides,
        **card.early_launch(),
    )


def replace_logits_triton(logits: Tensor, hidden: Tensor, selection: Selection) -> None:
    slots = selection.slots
    if extra := slots.token_ids.shape[2]:
        _replace_logits[(len(hidden), triton.cdiv(extra, ROWS_AT_ONCE))](
            logits,
            hidden,
            selection.token_slots,
            slots.weights,
            slots.directory,
            slots.token_ids,
            WIDTH=hidden.shape[1],
            VOCABULARY=logits.shape[1],
            ROWS_ENTRY=HEAD_ROWS,
            ROWS=ROWS_AT_ONCE,
            EXTRA=extra,
            BLOCK=BLOCK,
            **slots.strides,
            **card.early_launch(),
        )


@triton.jit
def _adapt_embeddings(
    out: tl.tensor,
    token_ids: tl.tensor,
    token_slots: tl.tensor,
    weights: tl.tensor,
    directory: tl.tensor,
    listed_ids: tl.tensor,
    WIDTH: tl.constexpr,
    VOCABULARY: tl.constexpr,
    ROWS_ENTRY: tl.constexpr,
    ENTRY: tl.constexpr,
    IDS: tl.constexpr,
    EXTRA: tl.constexpr,
    BLOCK: tl.constexpr,
    SLOT_GRAINS: tl.constexpr,
    ENTRIES: tl.constexpr,
    GRAIN: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_inputs(EARLY)
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    slot, token_id, inside = tl.load(token_slots + token).to(tl.int64), tl.load(token_ids + token), columns < WIDTH
    own, listed = weights + slot * SLOT_GRAINS * GRAIN, directory + 3 * slot * ENTRIES
    count, rank = tl.load(listed + 3 * ROWS_ENTRY), tl.load(listed + 3 * ENTRY)
    if count + rank > 0:
        index, ranks = tl.arange(0, IDS), tl.arange(0, GRAIN).to(tl.int64)[:, None]
        ids = tl.load(listed_ids + (2 * slot + ROWS_ENTRY) * EXTRA + index, index < count, -1)
        row, place = tl.max(tl.where(ids == token_id, index, -1)), out + token * WIDTH + columns
        rows = own + tl.load(listed + 3 * ROWS_ENTRY + 1).to(tl.int64) * GRAIN
        replaced = tl.load(rows + row * WIDTH + columns, inside & (row >= 0))
        line = tl.where(row >= 0, replaced, tl.load(place, inside)).to(tl.float32)
        down = own + tl.load(listed + 3 * ENTRY + 1).to(tl.int64) * GRAIN + token_id
        up = own + tl.load(listed + 3 * ENTRY + 2).to(tl.int64) * GRAIN + columns[None, :]
        for first in range(0, rank, GRAIN):
            low = tl.load(down + (first + ranks) * VOCABULARY).to(tl.float32)
            line += tl.sum(low * tl.load(up + (first + ranks) * WIDTH, inside[None, :], 0.0).to(tl.float32), 0)
        tl.store(place, line, inside)


@triton.jit
def _replace_logits(
    logits: tl.tensor,
    hidden: tl.tensor,
    token_slots: tl.tensor,
    weights: tl.tensor,
    directory: tl.tensor,
    listed_ids: tl.tensor,
    WIDTH: tl.constexpr,
    VOCABULARY: tl.constexpr,
    ROWS_ENTRY: tl.constexpr,
    ROWS: tl.constexpr,
    EXTRA: tl.constexpr,
    BLOCK: tl.constexpr,
    SLOT_GRAINS: tl.constexpr,
    ENTRIES: tl.constexpr,
    GRAIN: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_inputs(EARLY)
    line, index = tl.program_id(0).to(tl.int64), tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    slot = tl.load(token_slots + line).to(tl.int64)
    listed = directory + 3 * (slot * ENTRIES + ROWS_ENTRY)
    count = tl.load(listed)
    if tl.program_id(1) * ROWS < count:
        rows, own = weights + (slot * SLOT_GRAINS + tl.load(listed + 1)) * GRAIN + index[:, None] * WIDTH, index < count
        total = tl.zeros([ROWS, BLOCK], tl.float32)
        for first in range(0, WIDTH, BLOCK):
            columns = first + tl.arange(0, BLOCK)[None, :]
            part = tl.load(hidden + line * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
            total += tl.load(rows + columns, own[:, None] & (columns < WIDTH), 0.0).to(tl.float32) * part
        ids = tl.load(listed_ids + (2 * slot + ROWS_ENTRY) * EXTRA + index, own)
        tl.store(logits + line * VOCABULARY + ids, tl.sum(total, 1), own)
