"""Attention over a prefix that several single tokens share, which reads its KV once for a tile of them.

The results are parts, which the decode kernel merges with the rest of each token's context.
"""

import triton
import triton.language as tl
from torch import Tensor

from cypris_kernels.attention.flash import (
    Context,
    Parts,
    attend,
    common_arguments,
    empty_softmax,
    head_scales,
    heads_of,
    load_queries,
    store_heads,
)
from cypris_kernels.attention.tiles import attention_tile
from cypris_kernels.attention.work import SharedWork
from cypris_kernels.card import await_inputs
from cypris_kernels.paged import PagedKV, Scoring


def shared_attention(parts: Parts, queries: Tensor, scoring: Scoring, cache: PagedKV, work: SharedWork) -> None:
    heads = heads_of(queries, cache)
    _shared[(heads.groups, len(work.items))](
        *parts,
        queries,
        work.items,
        work.members,
        **common_arguments(scoring, cache, heads, attention_tile("shared", heads)),
    )


@triton.jit(do_not_specialize=["table_stride", "cache_scales"])
def _shared(
    partials: tl.tensor,
    log_masses: tl.tensor,
    queries: tl.tensor,
    items: tl.tensor,
    members: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    cache_scales: tl.tensor,  # Or None.
    page_table: tl.tensor,
    table_stride: int,
    scale: float,
    LAYOUT: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    tl.static_assert(LAYOUT.WINDOW == 0, "tokens with a window do not see the same prefix")
    GROUP: tl.constexpr = LAYOUT.GROUP
    BLOCK_M: tl.constexpr = LAYOUT.BLOCK_M
    INDEX: tl.constexpr = tl.int64 if LAYOUT.ROTARY else tl.int32
    HEADS: tl.constexpr = LAYOUT.KV_HEADS * GROUP
    kv_head, item = tl.program_id(0), items + 6 * tl.program_id(1)
    row, first_member, count = tl.load(item), tl.load(item + 1), tl.load(item + 2)
    start, end, split = tl.load(item + 3), tl.load(item + 4), tl.load(item + 5)
    member, head = tl.arange(0, BLOCK_M) // GROUP, kv_head * GROUP + tl.arange(0, BLOCK_M) % GROUP
    token = tl.load(members + 2 * (first_member + member), member < count)
    slot = tl.load(members + 2 * (first_member + member) + 1, member < count).to(INDEX) + split
    scale, gain = head_scales(scale, cache_scales, kv_head, LAYOUT)
    await_inputs(EARLY)
    if count > 0:
        q = load_queries(queries, token * HEADS + head, member < count, LAYOUT)
        softmax = empty_softmax(BLOCK_M, LAYOUT.BLOCK_D)
        context = Context(keys, values, kv_head, page_table + row * table_stride, 0, scale)
        total, mass, peak = attend(softmax, q, None, context, start, end, LAYOUT, False)
        store_heads(partials, slot * HEADS + head, member < count, total * gain / mass[:, None], LAYOUT)
        tl.store(log_masses + slot * HEADS + head, peak + tl.log2(mass), member < count)
