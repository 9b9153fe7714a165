"""Attention for single tokens. A program takes one split of one token's context, for one KV head.

The split that finishes last merges them all, in a fixed order, which saves a second launch.
"""

import triton
import triton.language as tl
from torch import Tensor

from cypris_kernels import card
from cypris_kernels.attention.flash import (
    LOWEST,
    Context,
    Parts,
    attend,
    common_arguments,
    empty_softmax,
    head_scales,
    heads_of,
    load_queries,
    prefetch_tile,
    store_heads,
    with_sinks,
)
from cypris_kernels.attention.tiles import Heads, attention_tile, deep_decode_tile
from cypris_kernels.attention.work import Work
from cypris_kernels.card import await_inputs
from cypris_kernels.paged import PagedKV, Scoring, Tokens

PROGRAMS_BESIDE_RUNS = 6  # For each multiprocessor.
MERGED_ELEMENTS = 4096  # What one turn of the merge holds in registers.


def decode_attention(
    out: Tensor, parts: Parts, queries: Tensor, scoring: Scoring, tokens: Tokens, cache: PagedKV, work: Work
) -> None:
    heads = heads_of(queries, cache)
    padded_group = triton.next_power_of_2(heads.group)
    deep = None if work.shared or work.prefill is not None else deep_decode_tile(heads, len(queries))
    most_programs = len(queries) + heads.wave if deep else _most_programs(heads, work)
    _decode[(heads.groups, min(len(work.decode), most_programs))](
        out,
        *parts,
        queries,
        tokens.positions,
        work.decode,
        len(work.decode) - 1,
        work.arrivals,
        scoring.sinks,
        BLOCK_GROUP=padded_group,
        BLOCK_SPLITS=max(1, MERGED_ELEMENTS // (padded_group * heads.padded_size)),
        PREFETCHES=bool(deep) and card.current().hopper and not heads.rotary,
        **common_arguments(scoring, cache, heads, deep or attention_tile("decode", heads)),
    )


def _most_programs(heads: Heads, work: Work) -> int:
    """Idle programs are not free. With more items than programs, those take several each, which balances less well."""
    if work.prefill is not None:  # Any number of the tokens may be single.
        return card.current().multiprocessors * PROGRAMS_BESIDE_RUNS // heads.groups + 1
    return len(work.decode)


@triton.jit(do_not_specialize=["last_item", "table_stride", "cache_scales", "sinks"])
def _decode(
    out: tl.tensor,
    partials: tl.tensor,
    log_masses: tl.tensor,
    queries: tl.tensor,
    positions: tl.tensor,
    items: tl.tensor,
    last_item: int,
    arrivals: tl.tensor,
    sinks: tl.tensor,  # Or None.
    keys: tl.tensor,
    values: tl.tensor,
    cache_scales: tl.tensor,  # Or None.
    page_table: tl.tensor,
    table_stride: int,
    scale: float,
    LAYOUT: tl.constexpr,
    BLOCK_GROUP: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    PREFETCHES: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    GROUP: tl.constexpr = LAYOUT.GROUP
    HEADS: tl.constexpr = LAYOUT.KV_HEADS * GROUP
    INDEX: tl.constexpr = tl.int64 if LAYOUT.ROTARY else tl.int32  # A token's latent queries can have 2**16 elements.
    kv_head, item = tl.program_id(0), tl.program_id(1)
    token, row, split, splits, shared, first_slot, slots, position = _read_item(items, item, positions)
    scale, gain = head_scales(scale, cache_scales, kv_head, LAYOUT)
    if PREFETCHES and splits > 0:
        earliest, start, end = _span(position, split, splits, shared, LAYOUT)
        context = Context(keys, values, kv_head, page_table + row * table_stride, earliest, scale)
        prefetch_tile(context, start, end, LAYOUT)
    await_inputs(EARLY)
    while splits > 0:
        earliest, start, end = _span(position, split, splits, shared, LAYOUT)
        member, token_heads = tl.arange(0, LAYOUT.BLOCK_M), token.to(INDEX) * HEADS + kv_head * GROUP
        q = load_queries(queries, token_heads + member, member < GROUP, LAYOUT)
        context = Context(keys, values, kv_head, page_table + row * table_stride, earliest, scale)
        softmax, q_positions = empty_softmax(LAYOUT.BLOCK_M, LAYOUT.BLOCK_D), position + tl.zeros_like(member)
        if sinks is not None:
            softmax = with_sinks(softmax, sinks + kv_head * GROUP + member, (member < GROUP) & (split == 0))
        total, mass, peak = attend(softmax, q, q_positions, context, start, end, LAYOUT, True)
        mass = tl.where(mass == 0, 1.0, mass)  # An empty split; its peak keeps it out of the merge.

        if slots == 1:
            store_heads(out, token_heads + member, member < GROUP, total * gain / mass[:, None], LAYOUT)
        else:
            first_heads = first_slot.to(INDEX) * HEADS + kv_head * GROUP
            slot_heads = first_heads + (slots - splits + split) * HEADS
            store_heads(partials, slot_heads + member, member < GROUP, total * gain / mass[:, None], LAYOUT)
            tl.store(log_masses + slot_heads + member, peak + tl.log2(mass), member < GROUP)
            tl.debug_barrier()  # One thread announces the arrival, for the stores of all.
            counter = arrivals + first_slot * LAYOUT.KV_HEADS + kv_head
            if tl.atomic_add(counter, 1, sem="acq_rel") == splits - 1:
                tl.store(counter, 0)
                own_partials, own_masses = partials + first_heads * LAYOUT.HEAD_SIZE, log_masses + first_heads
                merged = _merge(own_partials, own_masses, slots, LAYOUT, BLOCK_SPLITS, BLOCK_GROUP)
                members = tl.arange(0, BLOCK_GROUP)
                store_heads(out, token_heads + members, members < GROUP, merged, LAYOUT)

        item = tl.minimum(item + tl.num_programs(1), last_item)
        token, row, split, splits, shared, first_slot, slots, position = _read_item(items, item, positions)


@triton.jit
def _span(
    position: tl.tensor, split: tl.tensor, splits: tl.tensor, shared: tl.tensor, LAYOUT: tl.constexpr
) -> tl.tuple:
    """The first position that is left for the token's splits, and this split's start and end."""
    earliest = tl.maximum(position + 1 - LAYOUT.WINDOW, 0) if LAYOUT.WINDOW else shared
    first_tile = earliest // LAYOUT.BLOCK_N
    tiles = position // LAYOUT.BLOCK_N + 1 - first_tile
    start = (first_tile + tiles * split // splits) * LAYOUT.BLOCK_N
    return earliest, start, tl.minimum((first_tile + tiles * (split + 1) // splits) * LAYOUT.BLOCK_N, position + 1)


@triton.jit
def _read_item(items: tl.tensor, item: tl.tensor, positions: tl.tensor) -> tl.tuple:
    fields = items + 7 * item
    token = tl.load(fields)
    row, split, splits = tl.load(fields + 1), tl.load(fields + 2), tl.load(fields + 3)
    shared, first_slot, slots = tl.load(fields + 4), tl.load(fields + 5), tl.load(fields + 6)
    return token, row, split, splits, shared, first_slot, slots, tl.load(positions + token)


@triton.jit
def _merge(
    partials: tl.tensor,
    log_masses: tl.tensor,
    splits: tl.tensor,
    LAYOUT: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK_GROUP: tl.constexpr,
) -> tl.tensor:
    HEAD_SIZE: tl.constexpr = LAYOUT.HEAD_SIZE
    member, lanes = tl.arange(0, BLOCK_GROUP), tl.arange(0, LAYOUT.BLOCK_D)
    total, mass, peak = empty_softmax(BLOCK_GROUP, LAYOUT.BLOCK_D)
    for first in range(0, splits, BLOCK_SPLITS):
        split = first + tl.arange(0, BLOCK_SPLITS)
        head = split[:, None] * (LAYOUT.KV_HEADS * LAYOUT.GROUP) + member[None, :]
        present = (split < splits)[:, None] & (member < LAYOUT.GROUP)[None, :]
        # .cg bypasses this multiprocessor's cache, which other programs' stores do not update.
        log_mass = tl.load(log_masses + head, present, LOWEST, cache_modifier=".cg")
        offsets = head[:, :, None] * HEAD_SIZE + lanes[None, None, :]
        part = tl.load(partials + offsets, present[:, :, None] & (lanes < HEAD_SIZE), 0.0, cache_modifier=".cg")
        new_peak = tl.maximum(peak, tl.max(log_mass, 0))
        weights, decay = tl.exp2(log_mass - new_peak[None, :]), tl.exp2(peak - new_peak)
        total = total * decay[:, None] + tl.sum(part * weights[:, :, None], 0)
        mass, peak = mass * decay + tl.sum(weights, 0), new_peak
    return total / mass[:, None]
