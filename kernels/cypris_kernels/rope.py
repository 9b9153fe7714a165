"""From the QKV projection to attention's inputs: per-head norm, rotary embedding, and the KV write."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from cypris_kernels import card, cpu
from cypris_kernels.card import await_inputs
from cypris_kernels.cpu.layer import rope_and_store_cpu
from cypris_kernels.norm import add_rms_norm_reference
from cypris_kernels.paged import PagedKV, Tokens

HEADS_PER_PROGRAM = 16


@dataclass(frozen=True)
class HeadNorm:
    query: Tensor  # [head size]
    key: Tensor
    eps: float


def rope_and_store(qkv: Tensor, angles: Tensor, norm: HeadNorm | None, tokens: Tokens, cache: PagedKV) -> Tensor:
    """Write keys and values to the cache, and return the queries as [tokens, heads, head size].

    qkv is [tokens, (heads + 2 * kv heads) * head size]. angles is [positions, head size] float32: cosines,
    then sines. Element i of a head is paired with element i + head size / 2.
    """
    if cpu.takes(qkv):
        return rope_and_store_cpu(qkv, angles, norm, tokens, cache)
    return (rope_and_store_triton if qkv.is_cuda else rope_and_store_reference)(qkv, angles, norm, tokens, cache)


def rope_and_store_reference(
    qkv: Tensor, angles: Tensor, norm: HeadNorm | None, tokens: Tokens, cache: PagedKV
) -> Tensor:
    _, kv_heads, page_size, head_size = cache.keys.shape
    heads = qkv.view(len(qkv), -1, head_size)
    rotary, values = heads[:, :-kv_heads], heads[:, -kv_heads:]
    if norm:
        queries = add_rms_norm_reference(rotary[:, :-kv_heads], None, norm.query, norm.eps)
        rotary = torch.cat([queries, add_rms_norm_reference(rotary[:, -kv_heads:], None, norm.key, norm.eps)], dim=1)
    cos, sin = angles[tokens.positions, None].chunk(2, dim=-1)
    first, second = rotary.chunk(2, dim=-1)
    rotary = torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(qkv.dtype)
    pages, slots = cache.page_table[tokens.rows, tokens.positions // page_size], tokens.positions % page_size
    cache.keys[pages, :, slots] = rotary[:, -kv_heads:]
    cache.values[pages, :, slots] = values
    return rotary[:, :-kv_heads]


def rope_and_store_triton(qkv: Tensor, angles: Tensor, norm: HeadNorm | None, tokens: Tokens, cache: PagedKV) -> Tensor:
    _, kv_heads, page_size, head_size = cache.keys.shape
    all_heads = qkv.shape[1] // head_size
    queries = qkv.new_empty(len(qkv), all_heads - 2 * kv_heads, head_size)
    _rope_and_store[(len(qkv), triton.cdiv(all_heads, HEADS_PER_PROGRAM))](
        queries,
        cache.keys,
        cache.values,
        qkv,
        angles,
        *((norm.query, norm.key, norm.eps) if norm else (None, None, 0.0)),
        tokens.rows,
        tokens.positions,
        cache.page_table,
        cache.page_table.stride(0),
        HEADS=queries.shape[1],
        KV_HEADS=kv_heads,
        HEAD_SIZE=head_size,
        PAGE=page_size,
        BLOCK_HEADS=HEADS_PER_PROGRAM,
        BLOCK_HALF=triton.next_power_of_2(head_size // 2),
        **card.early_launch(),
    )
    return queries


@triton.jit(do_not_specialize=["table_stride"])
def _rope_and_store(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    qkv: tl.tensor,
    angles: tl.tensor,
    query_gain: tl.tensor,  # Or None.
    key_gain: tl.tensor,
    eps: float,
    rows: tl.tensor,
    positions: tl.tensor,
    page_table: tl.tensor,
    table_stride: int,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    HALF: tl.constexpr = HEAD_SIZE // 2
    token = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None]
    lane = tl.arange(0, BLOCK_HALF)[None, :]
    in_half = lane < HALF
    inside = in_half & (head < HEADS + 2 * KV_HEADS)
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS

    position = tl.load(positions + token)
    page = tl.load(page_table + tl.load(rows + token) * table_stride + position // PAGE).to(tl.int64)
    cos = tl.load(angles + position.to(tl.int64) * HEAD_SIZE + lane, in_half)
    sin = tl.load(angles + position.to(tl.int64) * HEAD_SIZE + HALF + lane, in_half)
    await_inputs(EARLY)

    source = qkv + (token * (HEADS + 2 * KV_HEADS) + head) * HEAD_SIZE + lane
    raw_first, raw_second = tl.load(source, inside, 0.0), tl.load(source + HALF, inside, 0.0)
    first, second = raw_first.to(tl.float32), raw_second.to(tl.float32)
    if query_gain is not None:
        scale = tl.rsqrt(tl.sum(first * first + second * second, 1) / HEAD_SIZE + eps)[:, None]
        first *= scale * _gain(query_gain, key_gain, is_query, lane, in_half)
        second *= scale * _gain(query_gain, key_gain, is_query, HALF + lane, in_half)
    first, second = first * cos - second * sin, second * cos + first * sin

    query = queries + (token * HEADS + head) * HEAD_SIZE + lane
    tl.store(query, first, inside & is_query)
    tl.store(query + HALF, second, inside & is_query)
    kv_head = head - tl.where(is_value, HEADS + KV_HEADS, HEADS)
    slot = ((page * KV_HEADS + kv_head) * PAGE + position % PAGE) * HEAD_SIZE + lane
    tl.store(keys + slot, first, inside & ~is_query & ~is_value)
    tl.store(keys + slot + HALF, second, inside & ~is_query & ~is_value)
    tl.store(values + slot, raw_first, inside & is_value)
    tl.store(values + slot + HALF, raw_second, inside & is_value)


@triton.jit
def _gain(query: tl.tensor, key: tl.tensor, is_query: tl.tensor, lane: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.where(is_query, tl.load(query + lane, inside, 0.0), tl.load(key + lane, inside, 0.0)).to(tl.float32)
