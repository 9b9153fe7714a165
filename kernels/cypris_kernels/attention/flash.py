"""The loop that the attention kernels run: online softmax over tiles of one KV head's pages."""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from cypris_kernels import card
from cypris_kernels.attention.tiles import Heads, Tile
from cypris_kernels.paged import PagedKV

# The running maximum starts finite, so that a row which has seen no position yields zeros and not NaN.
LOWEST = tl.constexpr(-1e30)


class Parts(NamedTuple):
    """Scratch for results over parts of a context."""

    partials: Tensor  # [slots, heads, head size] float32: each part's own result.
    log_masses: Tensor  # [slots, heads] float32: the log2 of its weight.


class Softmax(NamedTuple):
    """Per row of a tile: the weighted sum of values, the sum of weights, and the score that both are relative to."""

    total: tl.tensor
    mass: tl.tensor
    peak: tl.tensor


class Context(NamedTuple):
    """One sequence's KV for one head."""

    k: tl.tensor  # The whole cache: a pointer, or a descriptor of it as [lines, head size].
    v: tl.tensor
    kv_head: tl.tensor
    pages: tl.tensor  # The sequence's page table.
    earliest: tl.tensor  # The first position that any row of the tile sees.
    scale: tl.tensor


class Layout(NamedTuple):
    BLOCK_N: tl.constexpr
    KV_HEADS: tl.constexpr
    HEAD_SIZE: tl.constexpr
    PAGE: tl.constexpr
    WINDOW: tl.constexpr


def heads_of(queries: Tensor, cache: PagedKV) -> Heads:
    return Heads(queries.shape[1], cache.keys.shape[1], queries.shape[2], queries.element_size())


def common_arguments(scale: float, cache: PagedKV, heads: Heads, tile: Tile) -> dict[str, Any]:
    return {
        "keys": cache.keys,
        "values": cache.values,
        "page_table": cache.page_table,
        "table_stride": cache.page_table.stride(0),
        "scale": scale * math.log2(math.e),  # The kernels use base 2.
        "KV_HEADS": heads.kv,
        "GROUP": heads.group,
        "HEAD_SIZE": heads.size,
        "PAGE": cache.keys.shape[2],
        "WINDOW": cache.window or 0,
        "BLOCK_M": tile.rows,
        "BLOCK_N": tile.positions,
        "BLOCK_D": heads.padded_size,
        "num_warps": tile.warps,
        "num_stages": tile.stages,
        **card.early_launch(),
    }


@triton.jit
def empty_softmax(ROWS: tl.constexpr, BLOCK_D: tl.constexpr) -> Softmax:
    mass = tl.zeros([ROWS], tl.float32)
    return Softmax(tl.zeros([ROWS, BLOCK_D], tl.float32), mass, mass + LOWEST)


@triton.jit
def attend(
    softmax: Softmax,
    q: tl.tensor,  # [rows, padded head size]
    q_positions: tl.tensor,  # [rows]. Only a masked loop reads it.
    context: Context,
    start: tl.tensor,  # A multiple of BLOCK_N.
    end: tl.tensor,
    LAYOUT: tl.constexpr,
    MASKED: tl.constexpr,  # If not, every row sees every position of every tile.
    DESCRIBED: tl.constexpr = False,  # The context holds descriptors. They cannot mask, nor cross pages.
) -> Softmax:
    BLOCK_N: tl.constexpr = LAYOUT.BLOCK_N
    HEAD_SIZE: tl.constexpr = LAYOUT.HEAD_SIZE
    PAGE: tl.constexpr = LAYOUT.PAGE
    total, mass, peak = softmax
    steps, lanes = tl.arange(0, BLOCK_N), tl.arange(0, q.shape[1])[None, :]
    # The page number is loaded a turn ahead. Loaded in its own turn, it would take half of the pipeline's stages.
    upcoming = tl.load(context.pages + start // PAGE, start < end, 0)
    for first in range(start, end, BLOCK_N):
        positions = first + steps
        if BLOCK_N <= PAGE:
            line = (upcoming * LAYOUT.KV_HEADS + context.kv_head) * PAGE + first % PAGE
            upcoming = tl.load(context.pages + (first + BLOCK_N) // PAGE, first + BLOCK_N < end, 0)
            offsets = line.to(tl.int64) * HEAD_SIZE + (steps[:, None] * HEAD_SIZE + lanes)
        else:
            page = tl.load(context.pages + positions // PAGE, positions < end, 0)
            lines = (page * LAYOUT.KV_HEADS + context.kv_head) * PAGE + steps % PAGE
            offsets = lines.to(tl.int64)[:, None] * HEAD_SIZE + lanes

        present = lanes < HEAD_SIZE
        if MASKED:  # Slots outside the context may hold NaN, which a weight of zero would not cancel.
            present &= ((positions >= context.earliest) & (positions < end))[:, None]
        if DESCRIBED:
            k, v = context.k.load([line, 0]), context.v.load([line, 0])
        else:
            k, v = tl.load(context.k + offsets, present, 0.0), tl.load(context.v + offsets, present, 0.0)

        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if MASKED:
            visible = positions[None, :] <= q_positions[:, None]
            if LAYOUT.WINDOW:
                visible &= positions[None, :] > q_positions[:, None] - LAYOUT.WINDOW
            scores = tl.where(visible, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * context.scale)
        weights = tl.exp2(scores * context.scale - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        mass = mass * decay + tl.sum(weights, 1)
        total = tl.dot(weights.to(v.dtype), v, total * decay[:, None], input_precision="ieee")
        peak = new_peak
    return Softmax(total, mass, peak)
