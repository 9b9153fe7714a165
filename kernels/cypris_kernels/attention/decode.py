"""Attention for single tokens. A program takes one split of one token's context, for one KV head.

The split that finishes last merges them all, in a fixed order, which saves a second launch.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from cypris_kernels import card
from cypris_kernels.attention.flash import LOWEST, Context, Layout, attend, empty_softmax, heads_of, shared_arguments
from cypris_kernels.attention.tiles import decode_tile
from cypris_kernels.attention.work import DecodeWork
from cypris_kernels.card import await_inputs
from cypris_kernels.paged import PagedKV, Tokens

MOST_PROGRAMS_PER_MULTIPROCESSOR = 6  # Idle programs are not free; with more items, programs take several each.
MERGED_ELEMENTS = 4096  # What one turn of the merge holds in registers.


def decode_attention(
    out: Tensor, queries: Tensor, scale: float, tokens: Tokens, cache: PagedKV, work: DecodeWork
) -> None:
    heads = heads_of(queries, cache)
    items, padded_group = len(work.items), triton.next_power_of_2(heads.group)
    _decode[(heads.kv, min(items, card.current().multiprocessors * MOST_PROGRAMS_PER_MULTIPROCESSOR // heads.kv + 1))](
        out,
        queries,
        tokens.positions,
        work.items,
        items - 1,
        work.arrivals,
        queries.new_empty(items, heads.query, heads.size, dtype=torch.float32),
        queries.new_empty(items, heads.query, dtype=torch.float32),
        BLOCK_GROUP=padded_group,
        BLOCK_SPLITS=max(1, MERGED_ELEMENTS // (padded_group * heads.padded_size)),
        **shared_arguments(scale, cache, heads, decode_tile(heads)),
    )


@triton.jit(do_not_specialize=["last_item", "table_stride"])
def _decode(
    out: tl.tensor,
    queries: tl.tensor,
    positions: tl.tensor,
    items: tl.tensor,
    last_item: int,
    arrivals: tl.tensor,
    partials: tl.tensor,  # [items, heads, head size]: each split's own result.
    log_masses: tl.tensor,  # [items, heads]: the log2 of its weight.
    keys: tl.tensor,
    values: tl.tensor,
    page_table: tl.tensor,
    table_stride: int,
    scale: float,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PAGE: tl.constexpr,
    WINDOW: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_GROUP: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    HEADS: tl.constexpr = KV_HEADS * GROUP
    LAYOUT: tl.constexpr = Layout(BLOCK_N, KV_HEADS, HEAD_SIZE, PAGE, WINDOW)
    kv_head, item = tl.program_id(0), tl.program_id(1)
    row, token, split, splits, position = _read_item(items, item, positions)
    await_inputs(EARLY)
    while splits > 0:
        earliest = tl.maximum(position + 1 - WINDOW, 0) if WINDOW else 0
        first_tile = earliest // BLOCK_N
        tiles = position // BLOCK_N + 1 - first_tile
        start = (first_tile + tiles * split // splits) * BLOCK_N
        end = tl.minimum((first_tile + tiles * (split + 1) // splits) * BLOCK_N, position + 1)

        member, lanes = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)[None, :]
        inside = (member < GROUP)[:, None] & (lanes < HEAD_SIZE)
        offsets = member[:, None] * HEAD_SIZE + lanes
        token_heads = token * HEADS + kv_head * GROUP
        q = tl.load(queries + token_heads * HEAD_SIZE + offsets, inside, 0.0)
        part, pages = kv_head * PAGE * HEAD_SIZE, page_table + row * table_stride
        context = Context(keys + part, values + part, pages, earliest, scale)
        softmax, q_positions = empty_softmax(BLOCK_M, BLOCK_D), position + tl.zeros_like(member)
        total, mass, peak = attend(softmax, q, q_positions, context, start, end, LAYOUT, True)
        mass = tl.where(mass == 0, 1.0, mass)  # An empty split; its peak keeps it out of the merge.

        if splits == 1:
            tl.store(out + token_heads * HEAD_SIZE + offsets, total / mass[:, None], inside)
        else:
            item_heads = item * HEADS + kv_head * GROUP
            tl.store(partials + item_heads * HEAD_SIZE + offsets, total / mass[:, None], inside)
            tl.store(log_masses + item_heads + member, peak + tl.log2(mass), member < GROUP)
            tl.debug_barrier()  # One thread announces the arrival, for the stores of all.
            counter = arrivals + (item - split) * KV_HEADS + kv_head
            if tl.atomic_add(counter, 1, sem="acq_rel") == splits - 1:
                tl.store(counter, 0)
                first_heads = item_heads - split * HEADS
                _merge(
                    out + token_heads * HEAD_SIZE,
                    partials + first_heads * HEAD_SIZE,
                    log_masses + first_heads,
                    splits,
                    HEADS,
                    GROUP,
                    HEAD_SIZE,
                    BLOCK_SPLITS,
                    BLOCK_GROUP,
                    BLOCK_D,
                )

        item = tl.minimum(item + tl.num_programs(1), last_item)
        row, token, split, splits, position = _read_item(items, item, positions)


@triton.jit
def _read_item(items: tl.tensor, item: tl.tensor, positions: tl.tensor) -> tl.tuple:
    fields = items + 4 * item
    token = tl.load(fields)
    return tl.load(fields + 1), token, tl.load(fields + 2), tl.load(fields + 3), tl.load(positions + token)


@triton.jit
def _merge(
    out: tl.tensor,
    partials: tl.tensor,
    log_masses: tl.tensor,
    splits: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK_GROUP: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    member, lanes = tl.arange(0, BLOCK_GROUP), tl.arange(0, BLOCK_D)
    total, mass, peak = empty_softmax(BLOCK_GROUP, BLOCK_D)
    for first in range(0, splits, BLOCK_SPLITS):
        split = first + tl.arange(0, BLOCK_SPLITS)
        head = split[:, None] * HEADS + member[None, :]
        present = (split < splits)[:, None] & (member < GROUP)[None, :]
        # .cg bypasses this multiprocessor's cache, which other programs' stores do not update.
        log_mass = tl.load(log_masses + head, present, LOWEST, cache_modifier=".cg")
        offsets = head[:, :, None] * HEAD_SIZE + lanes[None, None, :]
        part = tl.load(partials + offsets, present[:, :, None] & (lanes < HEAD_SIZE), 0.0, cache_modifier=".cg")
        new_peak = tl.maximum(peak, tl.max(log_mass, 0))
        weights, decay = tl.exp2(log_mass - new_peak[None, :]), tl.exp2(peak - new_peak)
        total = total * decay[:, None] + tl.sum(part * weights[:, :, None], 0)
        mass, peak = mass * decay + tl.sum(weights, 0), new_peak
    inside = (member < GROUP)[:, None] & (lanes < HEAD_SIZE)[None, :]
    tl.store(out + member[:, None] * HEAD_SIZE + lanes[None, :], total / mass[:, None], inside)
