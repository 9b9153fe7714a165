"""The loop that the attention kernels run: online softmax over tiles of one KV head's pages.

A float8 cache is read as int16, two lanes to an element, because the instructions that feed the matrix units
transpose nothing smaller. Its even and its odd lanes then have a product each, in float16 whatever the queries' type.

A latent cache has one head. Its query heads form groups, which the kernels treat like those of so many KV heads.
A line is read once, in two pieces: the latent, which is both value and key, and the key's rotary lanes.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from cypris_kernels import card, invariance
from cypris_kernels.attention.tiles import Heads, Tile
from cypris_kernels.card import prefetch
from cypris_kernels.float8 import Float8, float8_of, widen, widening_factor
from cypris_kernels.paged import PagedKV, Scoring

# The running maximum starts finite, so that a row which has seen no position yields zeros and not NaN.
LOWEST = tl.constexpr(-1e30)
LOG2_E = tl.constexpr(math.log2(math.e))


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

    k: tl.tensor  # The whole cache: a pointer, or a descriptor of it with a line for each position and head.
    v: tl.tensor
    kv_head: tl.tensor
    pages: tl.tensor  # The sequence's page table.
    earliest: tl.tensor  # The first position that any row of the tile sees.
    scale: tl.tensor


class Layout(NamedTuple):
    """All that a kernel knows of its layer and its tile when it is compiled."""

    KV_HEADS: int  # Or groups of a latent's heads.
    GROUP: int
    HEAD_SIZE: int
    PAGE: int
    WINDOW: int
    FLOAT8: Float8 | None
    SOFT_CAP: float  # In base 2, or 0.
    ROTARY: int  # The lanes that follow a latent, or 0.
    BLOCK_M: int
    BLOCK_N: int
    BLOCK_D: int
    BLOCK_R: int
    INVARIANT: bool


def heads_of(queries: Tensor, cache: PagedKV) -> Heads:
    _, kv_heads, _, size = cache.values.shape
    return Heads(queries.shape[1], kv_heads, size, queries.element_size(), cache.keys.element_size(), cache.rotary)


def common_arguments(scoring: Scoring, cache: PagedKV, heads: Heads, tile: Tile) -> dict[str, Any]:
    keys, values = cache.viewed(float8_as=torch.int16)
    layout = Layout(
        KV_HEADS=heads.groups,
        GROUP=heads.group,
        HEAD_SIZE=heads.size,
        PAGE=cache.keys.shape[2],
        WINDOW=cache.window or 0,
        FLOAT8=float8_of(cache.keys.dtype),
        SOFT_CAP=(scoring.soft_cap or 0) * LOG2_E.value,
        ROTARY=heads.rotary,
        BLOCK_M=tile.rows,
        BLOCK_N=tile.positions,
        BLOCK_D=heads.padded_size,
        BLOCK_R=heads.padded(heads.rotary) if heads.rotary else 0,
        INVARIANT=invariance.required(),
    )
    return {
        "keys": keys,
        "values": values,
        "cache_scales": cache.scales,
        "page_table": cache.page_table,
        "table_stride": cache.page_table.stride(0),
        "scale": scoring.scale * LOG2_E.value,  # The kernels use base 2.
        "LAYOUT": layout,
        "num_warps": tile.warps,
        "num_stages": tile.stages,
        **card.early_launch(),
    }


@triton.jit
def head_scales(scale: tl.tensor, cache_scales: tl.tensor, kv_head: tl.tensor, LAYOUT: tl.constexpr) -> tl.tuple:
    """What a head's scores and its results are multiplied by."""
    FLOAT8: tl.constexpr = LAYOUT.FLOAT8
    gain = 1.0
    if FLOAT8 is not None:
        if LAYOUT.ROTARY:
            gain = tl.load(cache_scales) * widening_factor(FLOAT8)
            scale *= gain
        else:
            scale *= tl.load(cache_scales + kv_head) * widening_factor(FLOAT8)
            gain = tl.load(cache_scales + LAYOUT.KV_HEADS + kv_head) * widening_factor(FLOAT8)
    return scale, gain


@triton.jit
def load_queries(queries: tl.tensor, heads: tl.tensor, present: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """As `attend` takes them. `heads` count through all tokens."""
    if LAYOUT.ROTARY:
        q = _latent_pieces(queries, heads, present, LAYOUT)
    else:
        lanes = tl.arange(0, LAYOUT.BLOCK_D)[None, :]
        inside = present[:, None] & (lanes < LAYOUT.HEAD_SIZE)
        q = tl.load(queries + heads[:, None] * LAYOUT.HEAD_SIZE + lanes, inside, 0.0)
    return q


@triton.jit
def store_heads(out: tl.tensor, heads: tl.tensor, present: tl.tensor, lines: tl.tensor, LAYOUT: tl.constexpr) -> None:
    lanes = tl.arange(0, LAYOUT.BLOCK_D)[None, :]
    tl.store(out + heads[:, None] * LAYOUT.HEAD_SIZE + lanes, lines, present[:, None] & (lanes < LAYOUT.HEAD_SIZE))


@triton.jit
def _latent_pieces(
    source: tl.tensor, lines: tl.tensor, present: tl.tensor, LAYOUT: tl.constexpr, PACKED: tl.constexpr = 1
) -> tl.tuple:
    """The latents and the rotary lanes of some lines of the queries, or of the cache."""
    LATENT: tl.constexpr = LAYOUT.HEAD_SIZE // PACKED
    ROTARY: tl.constexpr = LAYOUT.ROTARY // PACKED
    starts = source + lines.to(tl.int64)[:, None] * (LATENT + ROTARY)
    lanes = tl.arange(0, LAYOUT.BLOCK_D // PACKED)[None, :]
    rotary_lanes = tl.arange(0, LAYOUT.BLOCK_R // PACKED)[None, :]
    latents = tl.load(starts + lanes, present[:, None] & (lanes < LATENT), 0)
    return latents, tl.load(starts + LATENT + rotary_lanes, present[:, None] & (rotary_lanes < ROTARY), 0)


@triton.jit
def empty_softmax(ROWS: tl.constexpr, BLOCK_D: tl.constexpr) -> Softmax:
    mass = tl.zeros([ROWS], tl.float32)
    return Softmax(tl.zeros([ROWS, BLOCK_D], tl.float32), mass, mass + LOWEST)


@triton.jit
def with_sinks(softmax: Softmax, sinks: tl.tensor, counted: tl.tensor) -> Softmax:
    """Start each counted row of an empty softmax with the score that it points to."""
    peak = tl.load(sinks, counted, 0.0).to(tl.float32) * LOG2_E
    return Softmax(softmax.total, counted.to(tl.float32), tl.where(counted, tl.maximum(peak, LOWEST), LOWEST))


@triton.jit
def attend(
    softmax: Softmax,
    q: tl.tensor,  # [rows, padded head size], or a latent and its rotary lanes.
    q_positions: tl.tensor,  # [rows]. Only a masked loop reads it.
    context: Context,
    start: tl.tensor,  # A multiple of BLOCK_N.
    end: tl.tensor,
    LAYOUT: tl.constexpr,
    MASKED: tl.constexpr,  # If not, every row sees every position of every tile.
    DESCRIBED: tl.constexpr = False,  # The context holds descriptors. They cannot mask, nor cross pages.
    q_reaches: tl.tensor = None,  # [rows]: the last position that each sees, if not its own.
) -> Softmax:
    BLOCK_N: tl.constexpr = LAYOUT.BLOCK_N
    PAGE: tl.constexpr = LAYOUT.PAGE
    FLOAT8: tl.constexpr = LAYOUT.FLOAT8
    PACKED: tl.constexpr = 1 if FLOAT8 is None else 2
    WIDTH: tl.constexpr = LAYOUT.HEAD_SIZE // PACKED
    total, mass, peak = softmax
    steps, lanes = tl.arange(0, BLOCK_N), tl.arange(0, LAYOUT.BLOCK_D // PACKED)[None, :]
    if LAYOUT.ROTARY:
        q, q_rotary = q
        if FLOAT8 is not None:
            q_rotary = _even_and_odd(q_rotary.to(tl.float16))
    if FLOAT8 is not None:
        q, total = _even_and_odd(q.to(tl.float16)), _even_and_odd(total)
    # The page number is loaded a turn ahead. Loaded in its own turn, it would take half of the pipeline's stages.
    upcoming = tl.load(context.pages + start // PAGE, start < end, 0)
    for first in range(start, end, BLOCK_N):
        positions = first + steps
        if BLOCK_N <= PAGE:
            line = _first_line(upcoming, context.kv_head, LAYOUT) + first % PAGE
            upcoming = tl.load(context.pages + (first + BLOCK_N) // PAGE, first + BLOCK_N < end, 0)
            lines, offsets = line + steps, line.to(tl.int64) * WIDTH + (steps[:, None] * WIDTH + lanes)
        else:
            page = tl.load(context.pages + positions // PAGE, positions < end, 0)
            # Triton 3.6 would take a sum for a multiple of PAGE, and load lines as if all were aligned.
            lines = _first_line(page, context.kv_head, LAYOUT) | steps % PAGE
            offsets = lines.to(tl.int64)[:, None] * WIDTH + lanes

        present, held = lanes < WIDTH, steps < BLOCK_N
        if MASKED:  # Slots outside the context may hold NaN, which a weight of zero would not cancel.
            held = (positions >= context.earliest) & (positions < end)
            present &= held[:, None]
        if LAYOUT.ROTARY:
            k, k_rotary = _latent_pieces(context.k, lines, held, LAYOUT, PACKED)
            v = k
        elif DESCRIBED:
            k, v = context.k.load([line, 0]), context.v.load([line, 0])
        else:
            k, v = tl.load(context.k + offsets, present, 0), tl.load(context.v + offsets, present, 0)

        scores, scale = _scores(q, k, FLOAT8), context.scale
        if LAYOUT.ROTARY:
            scores += _scores(q_rotary, k_rotary, FLOAT8)
        if LAYOUT.SOFT_CAP != 0:
            scores, scale = _tanh(scores * (scale / LAYOUT.SOFT_CAP)), LAYOUT.SOFT_CAP
        if MASKED:
            visible = positions[None, :] <= (q_positions if q_reaches is None else q_reaches)[:, None]
            if LAYOUT.WINDOW:
                visible &= positions[None, :] > q_positions[:, None] - LAYOUT.WINDOW
            scores = tl.where(visible, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
        if LAYOUT.INVARIANT:  # Left to the compiler, a product might be fused in one kernel and rounded in another.
            weights, decay = tl.exp2(tl.fma(scores, scale, -new_peak[:, None])), tl.exp2(peak - new_peak)
            mass = tl.fma(mass, decay, _sum_in_any_order(weights))
        else:
            weights, decay = tl.exp2(scores * scale - new_peak[:, None]), tl.exp2(peak - new_peak)
            mass = mass * decay + tl.sum(weights, 1)
        total = _add_values(total, decay[:, None], weights, v, FLOAT8)
        peak = new_peak
    if FLOAT8 is not None:
        total = tl.interleave(total[0], total[1])
    return Softmax(total, mass, peak)


@triton.jit
def prefetch_tile(context: Context, start: tl.tensor, end: tl.tensor, LAYOUT: tl.constexpr) -> None:
    """The first that `attend` would read. Not for a latent cache, nor for descriptors."""
    PACKED: tl.constexpr = 1 if LAYOUT.FLOAT8 is None else 2
    WIDTH: tl.constexpr = LAYOUT.HEAD_SIZE // PACKED
    APART: tl.constexpr = min(1024 // context.k.dtype.element_ty.primitive_bitwidth, LAYOUT.BLOCK_D // PACKED)
    if start < end:
        positions = tl.minimum(tl.maximum(start + tl.arange(0, LAYOUT.BLOCK_N), context.earliest), end - 1)
        page = tl.load(context.pages + positions // LAYOUT.PAGE)
        lines = _first_line(page, context.kv_head, LAYOUT) + positions % LAYOUT.PAGE
        lanes = tl.minimum(APART * tl.arange(0, LAYOUT.BLOCK_D // PACKED // APART), WIDTH - 1)
        offsets = lines.to(tl.int64)[:, None] * WIDTH + lanes[None, :]
        prefetch(context.k + offsets)
        prefetch(context.v + offsets)


@triton.jit
def _sum_in_any_order(weights: tl.tensor) -> tl.tensor:
    """Of each row, as integers: the order depends on the tile's layout. Added to 1, a weight is in steps of 2**-23."""
    steps = (weights + 1.0).to(tl.int32, bitcast=True) - 0x3F800000
    return tl.sum(steps, 1).to(tl.float32) * 2.0**-23


@triton.jit
def _first_line(page: tl.tensor, kv_head: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    return (page if LAYOUT.ROTARY else page * LAYOUT.KV_HEADS + kv_head) * LAYOUT.PAGE


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """The card's own instruction has 11 bits, and the cap multiplies its error."""
    small = tl.exp2(tl.abs(x) * (-2 * LOG2_E))
    return tl.where(x < 0, small - 1, 1 - small) / (1 + small)


@triton.jit
def _even_and_odd(x: tl.tensor) -> tl.tuple:
    return x.reshape(x.shape[0], x.shape[1] // 2, 2).split()


@triton.jit
def _scores(q: tl.tensor, k: tl.tensor, FLOAT8: tl.constexpr) -> tl.tensor:
    if FLOAT8 is None:
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
    else:
        even, odd = _widen(k, q[0].shape[0], FLOAT8)
        scores = tl.dot(q[1], tl.trans(odd), tl.dot(q[0], tl.trans(even)))
    return scores


@triton.jit
def _add_values(
    total: tl.tensor, decay: tl.tensor, weights: tl.tensor, v: tl.tensor, FLOAT8: tl.constexpr
) -> tl.tensor:
    if FLOAT8 is None:
        total = tl.dot(weights.to(v.dtype), v, total * decay, input_precision="ieee")
    else:
        even, odd = _widen(v, weights.shape[0], FLOAT8)
        weights = weights.to(tl.float16)
        total = tl.dot(weights, even, total[0] * decay), tl.dot(weights, odd, total[1] * decay)
    return total


@triton.jit
def _widen(pairs: tl.tensor, ROWS: tl.constexpr, FLOAT8: tl.constexpr) -> tl.tuple:
    """With few rows, each warp needs a part of the tile. With many, each needs all of it."""
    return widen(pairs, FLOAT8, ONCE=FLOAT8.BY_FIELDS and ROWS >= 64)
