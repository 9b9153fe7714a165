"""Attention over a prefix that several single tokens share, which reads its KV once for a tile of them.

The results are parts, which the decode kernel merges with the rest of each token's context.
"""

import triton
import triton.language as tl
from torch import Tensor

from cypris_kernels.attention.flash import (
    Context,
    Layout,
    Parts,
    attend,
    common_arguments,
    empty_softmax,
    head_scales,
    heads_of,
    latent_pieces,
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
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PAGE: tl.constexpr,
    WINDOW: tl.constexpr,
    FLOAT8: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    ROTARY: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_R: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    tl.static_assert(WINDOW == 0, "tokens with a window do not see the same prefix")
    LAYOUT: tl.constexpr = Layout(BLOCK_N, KV_HEADS, HEAD_SIZE, PAGE, WINDOW, FLOAT8, SOFT_CAP, ROTARY, BLOCK_R)
    HEADS: tl.constexpr = KV_HEADS * GROUP
    kv_head, item = tl.program_id(0), items + 6 * tl.program_id(1)
    row, first_member, count = tl.load(item), tl.load(item + 1), tl.load(item + 2)
    start, end, split = tl.load(item + 3), tl.load(item + 4), tl.load(item + 5)
    member, head = tl.arange(0, BLOCK_M) // GROUP, kv_head * GROUP + tl.arange(0, BLOCK_M) % GROUP
    token = tl.load(members + 2 * (first_member + member), member < count)
    slot = (
        tl.load(members + 2 * (first_member + member) + 1, member < count).to(tl.int64 if ROTARY else tl.int32) + split
    )
    scale, gain = head_scales(scale, cache_scales, kv_head, LAYOUT)
    await_inputs(EARLY)
    if count > 0:
        lanes = tl.arange(0, BLOCK_D)[None, :]
        inside = (member < count)[:, None] & (lanes < HEAD_SIZE)
        if ROTARY:
            q = latent_pieces(queries, token * HEADS + head, member < count, BLOCK_D, LAYOUT)
        else:
            q = tl.load(queries + (token * HEADS + head)[:, None] * HEAD_SIZE + lanes, inside, 0.0)
        context = Context(keys, values, kv_head, page_table + row * table_stride, 0, scale)
        total, mass, peak = attend(empty_softmax(BLOCK_M, BLOCK_D), q, None, context, start, end, LAYOUT, False)
        tl.store(partials + (slot * HEADS + head)[:, None] * HEAD_SIZE + lanes, total * gain / mass[:, None], inside)
        tl.store(log_masses + slot * HEADS + head, peak + tl.log2(mass), member < count)
