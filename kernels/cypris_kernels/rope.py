"""From the QKV projection to attention's inputs: per-head norm, rotary embedding, and the KV write."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from cypris_kernels import card, cpu
from cypris_kernels.card import await_inputs
from cypris_kernels.cpu.layer import rope_and_store_cpu
from cypris_kernels.float8 import float8_of, narrow
from cypris_kernels.norm import RMS, NormStyle, add_norm_reference
from cypris_kernels.paged import PagedKV, Tokens

HEADS_PER_PROGRAM = 16


@dataclass(frozen=True)
class HeadNorm:
    query: Tensor  # [head size], or with a line for each head.
    key: Tensor
    eps: float
    style: NormStyle = RMS
    query_bias: Tensor | None = None  # Both or neither.
    key_bias: Tensor | None = None


def rope_and_store(
    qkv: Tensor, angles: Tensor | None, norm: HeadNorm | None, tokens: Tokens, cache: PagedKV, interleaved: bool = False
) -> Tensor:
    """Write keys and values to the cache, and return the queries as [tokens, heads, head size].

    qkv is [tokens, (heads + 2 * kv heads) * head size]. angles is [positions, n] float32: cosines, then sines. The
    first n lanes of a head turn, lane i with lane i + n / 2, or if `interleaved` with its neighbour.
    """
    if cpu.takes(qkv):
        return rope_and_store_cpu(qkv, angles, norm, tokens, cache, interleaved)
    function = rope_and_store_triton if qkv.is_cuda else rope_and_store_reference
    return function(qkv, angles, norm, tokens, cache, interleaved)


def rope_and_store_reference(
    qkv: Tensor, angles: Tensor | None, norm: HeadNorm | None, tokens: Tokens, cache: PagedKV, interleaved: bool = False
) -> Tensor:
    _, kv_heads, page_size, head_size = cache.keys.shape
    heads = qkv.view(len(qkv), -1, head_size)
    queries, keys, values = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
    if norm:
        queries = add_norm_reference(queries, None, norm.query, norm.eps, norm.style, norm.query_bias)
        keys = add_norm_reference(keys, None, norm.key, norm.eps, norm.style, norm.key_bias)
    if angles is not None:
        queries, keys = (rotate_reference(x, angles[tokens.turned_by, None], interleaved) for x in (queries, keys))
    pages, slots = cache.page_table[tokens.rows, tokens.positions // page_size], tokens.positions % page_size
    sound = cache.encode(1, values).float().isfinite()  # See `PagedKV`.
    cache.keys[pages, :, slots] = cache.encode(0, keys.where(sound, torch.nan))
    cache.values[pages, :, slots] = cache.encode(1, values.where(sound, 0))
    out: Tensor = queries.to(qkv.dtype).contiguous()
    return out


def rotate_reference(x: Tensor, angles: Tensor, interleaved: bool) -> Tensor:
    """In float32."""
    (cos, sin), turning, still = angles.chunk(2, dim=-1), x[..., : angles.shape[-1]], x[..., angles.shape[-1] :]
    first, second = (turning[..., ::2], turning[..., 1::2]) if interleaved else turning.chunk(2, dim=-1)
    turned = torch.stack([first * cos - second * sin, second * cos + first * sin], dim=-1 if interleaved else -2)
    return torch.cat([turned.flatten(-2), still], dim=-1)


def rope_and_store_triton(
    qkv: Tensor, angles: Tensor | None, norm: HeadNorm | None, tokens: Tokens, cache: PagedKV, interleaved: bool = False
) -> Tensor:
    _, kv_heads, page_size, head_size = cache.keys.shape
    queries = qkv.new_empty(len(qkv), qkv.shape[1] // head_size - 2 * kv_heads, head_size)
    _rope_and_store[(len(qkv), triton.cdiv(queries.shape[1] + kv_heads, HEADS_PER_PROGRAM))](
        queries,
        *cache.viewed(float8_as=torch.uint8),
        cache.scales,
        qkv,
        angles,
        *((norm.query, norm.key, norm.query_bias, norm.key_bias, norm.eps) if norm else (None, None, None, None, 0.0)),
        tokens.rows,
        tokens.positions,
        tokens.angle_lines,
        cache.page_table,
        cache.page_table.stride(0),
        HEADS=queries.shape[1],
        KV_HEADS=kv_heads,
        HEAD_SIZE=head_size,
        TURNING=0 if angles is None else angles.shape[1] // 2,
        INTERLEAVED=interleaved,
        CENTRED=bool(norm and norm.style.centred),
        PLUS_ONE=bool(norm and norm.style.plus_one),
        GAIN_STRIDE=head_size if norm and norm.query.dim() > 1 else 0,
        PAGE=page_size,
        FLOAT8=float8_of(cache.keys.dtype),
        BLOCK_HEADS=HEADS_PER_PROGRAM,
        BLOCK_HALF=triton.next_power_of_2(head_size // 2),
        **card.early_launch(),
    )
    return queries


@triton.jit(do_not_specialize=["table_stride", "cache_scales"])
def _rope_and_store(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    cache_scales: tl.tensor,  # Or None.
    qkv: tl.tensor,
    angles: tl.tensor,  # Or None.
    query_gain: tl.tensor,  # Or None.
    key_gain: tl.tensor,
    query_bias: tl.tensor,  # Or None.
    key_bias: tl.tensor,
    eps: float,
    rows: tl.tensor,
    positions: tl.tensor,
    angle_lines: tl.tensor,  # Or None.
    page_table: tl.tensor,
    table_stride: int,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    TURNING: tl.constexpr,  # Pairs of lanes.
    INTERLEAVED: tl.constexpr,
    CENTRED: tl.constexpr,
    PLUS_ONE: tl.constexpr,
    GAIN_STRIDE: tl.constexpr,
    PAGE: tl.constexpr,
    FLOAT8: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A program takes some heads of one token's queries and keys. A value goes with its key."""
    HALF: tl.constexpr = HEAD_SIZE // 2
    token = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None]
    pair = tl.arange(0, BLOCK_HALF)[None, :]
    in_half = pair < HALF
    is_query, is_key = head < HEADS, (head >= HEADS) & (head < HEADS + KV_HEADS)
    inside, cached = in_half & (head < HEADS + KV_HEADS), in_half & is_key
    # A pair's first lane, and how far off its second is. Lanes that do not turn are paired with their neighbours.
    if INTERLEAVED:
        lane, apart = 2 * pair, 1
    elif TURNING == 0 or TURNING == HALF:
        lane, apart = pair, HALF
    else:
        lane, apart = tl.where(pair < TURNING, pair, 2 * pair), tl.where(pair < TURNING, TURNING, 1)

    position = tl.load(positions + token)
    page = tl.load(page_table + tl.load(rows + token) * table_stride + position // PAGE).to(tl.int64)
    if TURNING:
        line = (position if angle_lines is None else tl.load(angle_lines + token)).to(tl.int64)
        cos = tl.load(angles + line * (2 * TURNING) + pair, pair < TURNING)
        sin = tl.load(angles + line * (2 * TURNING) + TURNING + pair, pair < TURNING)
        if TURNING < HALF:
            cos, sin = tl.where(pair < TURNING, cos, 1.0), tl.where(pair < TURNING, sin, 0.0)
    if FLOAT8 is not None:
        key_factor = tl.div_rn(1.0, tl.load(cache_scales + head - HEADS, is_key, 1.0))
        value_factor = tl.div_rn(1.0, tl.load(cache_scales + KV_HEADS + head - HEADS, is_key, 1.0))
    if query_gain is not None:
        place = lane
        if GAIN_STRIDE:
            place += tl.where(is_query, head, head - HEADS) * GAIN_STRIDE
        normed = (in_half & is_query, cached) if GAIN_STRIDE else (in_half, in_half)
        first_gain = _own(query_gain, key_gain, is_query, place, normed, PLUS_ONE)
        second_gain = _own(query_gain, key_gain, is_query, apart + place, normed, PLUS_ONE)
    await_inputs(EARLY)

    source = qkv + (token * (HEADS + 2 * KV_HEADS) + head) * HEAD_SIZE + lane
    first, second = tl.load(source, inside, 0.0).to(tl.float32), tl.load(source + apart, inside, 0.0).to(tl.float32)
    first_value = tl.load(source + KV_HEADS * HEAD_SIZE, cached, 0.0).to(tl.float32)
    second_value = tl.load(source + KV_HEADS * HEAD_SIZE + apart, cached, 0.0).to(tl.float32)
    if query_gain is not None:
        if CENTRED:
            mean = tl.sum(first + second, 1)[:, None] / HEAD_SIZE
            first, second = tl.where(in_half, first - mean, 0.0), tl.where(in_half, second - mean, 0.0)
        scale = tl.rsqrt(tl.sum(first * first + second * second, 1) / HEAD_SIZE + eps)[:, None]
        first *= scale * first_gain
        second *= scale * second_gain
        if query_bias is not None:
            first += _own(query_bias, key_bias, is_query, place, normed, False)
            second += _own(query_bias, key_bias, is_query, apart + place, normed, False)
    if TURNING:
        first, second = first * cos - second * sin, second * cos + first * sin

    query = queries + (token * HEADS + head) * HEAD_SIZE + lane
    tl.store(query, first, inside & is_query)
    tl.store(query + apart, second, inside & is_query)
    if FLOAT8 is not None:
        first, second = first * key_factor, second * key_factor
        first_value, second_value = first_value * value_factor, second_value * value_factor
    slot = ((page * KV_HEADS + head - HEADS) * PAGE + position % PAGE) * HEAD_SIZE + lane
    _store_lanes(keys + slot, values + slot, first, first_value, cached, FLOAT8)
    _store_lanes(keys + slot + apart, values + slot + apart, second, second_value, cached, FLOAT8)


@triton.jit
def _store_lanes(
    keys: tl.tensor, values: tl.tensor, key: tl.tensor, value: tl.tensor, mask: tl.tensor, FLOAT8: tl.constexpr
) -> None:
    sound = tl.abs(value) < float("inf") if FLOAT8 is None else value == value  # See `PagedKV`. Float8 saturates.
    key, value = tl.where(sound, key, float("nan")), tl.where(sound, value, 0.0)
    if FLOAT8 is not None:
        key, value = narrow(key, FLOAT8), narrow(value, FLOAT8)
    tl.store(keys, key, mask)
    tl.store(values, value, mask)


@triton.jit
def _own(
    query: tl.tensor, key: tl.tensor, is_query: tl.tensor, place: tl.tensor, masks: tl.tuple, PLUS_ONE: tl.constexpr
) -> tl.tensor:
    """Each head's part of the queries' or the keys' parameter."""
    own = tl.where(is_query, tl.load(query + place, masks[0], 0.0), tl.load(key + place, masks[1], 0.0)).to(tl.float32)
    return own + 1 if PLUS_ONE else own
