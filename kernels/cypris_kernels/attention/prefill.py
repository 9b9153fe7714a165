"""Attention for runs of several tokens. A program takes one tile of tokens and one KV head."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from cypris_kernels import card
from cypris_kernels.attention.flash import (
    Context,
    attend,
    common_arguments,
    empty_softmax,
    head_scales,
    heads_of,
    load_queries,
    store_heads,
    with_sinks,
)
from cypris_kernels.attention.tiles import Heads, Tile, attention_tile
from cypris_kernels.card import await_inputs
from cypris_kernels.paged import PagedKV, Scoring, Tokens

# Each run may end in a part-filled tile. The grid allows for this many, since idle programs are not
# free; with more runs than that, programs take several items each.
EXPECTED_RUNS = 8


def prefill_attention(
    out: Tensor, queries: Tensor, scoring: Scoring, tokens: Tokens, cache: PagedKV, items: Tensor
) -> None:
    heads = heads_of(queries, cache)
    tile = attention_tile("prefill", heads)
    programs = min(len(items), len(queries) // (tile.rows // heads.group) + EXPECTED_RUNS)
    _prefill[(heads.groups, programs)](
        out,
        queries,
        tokens.positions,
        tokens.reaches,
        items,
        len(items) - 1,
        *_descriptors(cache, heads, tile),
        scoring.sinks,
        **common_arguments(scoring, cache, heads, tile),
    )


def _descriptors(cache: PagedKV, heads: Heads, tile: Tile) -> list[TensorDescriptor | None]:
    """With these, Hopper's copy engine fetches the tiles that need no mask, and threads compute no addresses."""
    whole_tiles = heads.size == heads.padded_size and not heads.rotary and tile.positions <= cache.keys.shape[2]
    if not (card.current().hopper and whole_tiles and heads.cache_bytes <= 2):
        return [None, None]
    parts = [part.view(-1, part.shape[3]) for part in cache.viewed(float8_as=torch.int16)]
    return [TensorDescriptor.from_tensor(part, [tile.positions, part.shape[1]]) for part in parts]


@triton.jit(do_not_specialize=["last_item", "table_stride", "cache_scales", "sinks"])
def _prefill(
    out: tl.tensor,
    queries: tl.tensor,
    positions: tl.tensor,
    reaches: tl.tensor,  # Or None.
    items: tl.tensor,
    last_item: int,
    key_tiles: tl.tensor,  # Or None.
    value_tiles: tl.tensor,
    sinks: tl.tensor,  # Or None.
    keys: tl.tensor,
    values: tl.tensor,
    cache_scales: tl.tensor,  # Or None.
    page_table: tl.tensor,
    table_stride: int,
    scale: float,
    LAYOUT: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    GROUP: tl.constexpr = LAYOUT.GROUP
    WINDOW: tl.constexpr = LAYOUT.WINDOW
    BLOCK_M: tl.constexpr = LAYOUT.BLOCK_M
    BLOCK_N: tl.constexpr = LAYOUT.BLOCK_N
    kv_head, item = tl.program_id(0), tl.program_id(1)
    count = tl.load(items + 3 * item + 2)
    scale, gain = head_scales(scale, cache_scales, kv_head, LAYOUT)
    await_inputs(EARLY)
    while count > 0:
        first_token, row = tl.load(items + 3 * item), tl.load(items + 3 * item + 1)
        first_position = tl.load(positions + first_token)
        token, member = tl.arange(0, BLOCK_M) // GROUP, tl.arange(0, BLOCK_M) % GROUP
        head = (first_token + token).to(tl.int64) * (LAYOUT.KV_HEADS * GROUP) + kv_head * GROUP + member
        q = load_queries(queries, head, token < count, LAYOUT)
        q_positions = first_position + tl.minimum(token, count - 1)

        earliest = tl.maximum(first_position + 1 - WINDOW, 0) if WINDOW else 0
        context = Context(keys, values, kv_head, page_table + row * table_stride, earliest, scale)
        softmax = empty_softmax(BLOCK_M, LAYOUT.BLOCK_D)
        if sinks is not None:
            softmax = with_sinks(softmax, sinks + kv_head * GROUP + member, token < count)
        # Tiles that every row sees whole lie between `clear` and `diagonal`, and need no mask.
        clear, diagonal, end = 0, (first_position + 1) // BLOCK_N * BLOCK_N, first_position + count
        q_reaches = None
        if reaches is not None:
            q_reaches = tl.load(reaches + first_token + tl.minimum(token, count - 1))
            diagonal = (tl.load(reaches + first_token) + 1) // BLOCK_N * BLOCK_N
            end = tl.load(reaches + first_token + count - 1) + 1
        if WINDOW:
            clear = tl.minimum(tl.cdiv(tl.maximum(first_position + count - WINDOW, 0), BLOCK_N) * BLOCK_N, diagonal)
            start = earliest // BLOCK_N * BLOCK_N
            softmax = attend(softmax, q, q_positions, context, start, clear, LAYOUT, True, q_reaches=q_reaches)
        if key_tiles is not None:
            described = Context(key_tiles, value_tiles, kv_head, context.pages, earliest, scale)
            softmax = attend(softmax, q, q_positions, described, clear, diagonal, LAYOUT, False, DESCRIBED=True)
        else:
            softmax = attend(softmax, q, q_positions, context, clear, diagonal, LAYOUT, False)
        softmax = attend(softmax, q, q_positions, context, diagonal, end, LAYOUT, True, q_reaches=q_reaches)
        store_heads(out, head, token < count, softmax.total * gain / softmax.mass[:, None], LAYOUT)

        item = tl.minimum(item + tl.num_programs(1), last_item)
        count = tl.load(items + 3 * item + 2)
