"""The calls into layer.c and attention.c."""

import struct
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from cypris_kernels import invariance
from cypris_kernels.cpu import TYPES, address, call, once_per_object
from cypris_kernels.paged import PagedKV, Tokens

if TYPE_CHECKING:
    from cypris_kernels.norm import NormStyle
    from cypris_kernels.rope import HeadNorm

NO_WINDOW = 2**31
CACHE_TYPES = TYPES | {torch.float8_e4m3fn: 8, torch.float8_e5m2: 9}  # As in float8.h.
FUNCTIONS = {"silu": 0, "gelu": 1, "gelu_tanh": 2, "relu": 3, "relu2": 4}  # As in layer.c.

_CACHE, _ACTIVATION = struct.Struct("10q"), struct.Struct("7q")
_NORM, _ROPE, _ATTENTION = struct.Struct("10q d"), struct.Struct("80s 5q 13q d"), struct.Struct("80s 5q 6q 2d")


def add_norm_cpu(
    stream: Tensor,
    update: Tensor | None,
    weight: Tensor,
    eps: float,
    style: "NormStyle",
    bias: Tensor | None,
    out: Tensor | None = None,
) -> Tensor:
    assert stream.is_contiguous() and weight.dtype == stream.dtype
    out = torch.empty_like(stream) if out is None else out
    tensors = out.data_ptr(), stream.data_ptr(), address(update), weight.data_ptr(), address(bias)
    call("add_norm", _NORM.pack(*tensors, TYPES[stream.dtype], *stream.shape, *style, eps))
    return out


def activate_cpu(x: Tensor, activation: str, gated: bool) -> Tensor:
    x, out = x.contiguous(), x.new_empty(len(x), x.shape[1] >> gated)
    sizes = TYPES[x.dtype], *out.shape, FUNCTIONS[activation], gated
    call("activate", _ACTIVATION.pack(out.data_ptr(), x.data_ptr(), *sizes))
    return out


def rope_and_store_cpu(
    qkv: Tensor,
    angles: Tensor | None,
    norm: "HeadNorm | None",
    tokens: Tokens,
    cache: PagedKV,
    interleaved: bool = False,
) -> Tensor:
    (count, width), (_, kv_heads, _, head_size) = qkv.shape, cache.keys.shape
    heads = width // head_size - 2 * kv_heads
    queries = qkv.new_empty((count, heads, head_size))
    paged = _describe(cache), tokens.rows.data_ptr(), tokens.positions.data_ptr(), count, heads, TYPES[qkv.dtype]
    turning = address(angles), tokens.turned_by.data_ptr(), 0 if angles is None else angles.shape[1] // 2, interleaved
    norming: tuple[float, ...] = (0,) * 8
    if norm:
        parameters = map(address, (norm.query, norm.key, norm.query_bias, norm.key_bias))
        norming = (*parameters, head_size * (norm.query.dim() > 1), *norm.style, norm.eps)
    call("rope_and_store", _ROPE.pack(*paged, queries.data_ptr(), qkv.data_ptr(), *turning, *norming))
    return queries


def paged_attention_cpu(
    queries: Tensor,
    scale: float,
    tokens: Tokens,
    cache: PagedKV,
    soft_cap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    count, heads, _ = queries.shape
    queries, value_size = queries.contiguous(), cache.values.shape[3]
    out = queries.new_empty((count, heads, value_size))
    paged = _describe(cache), tokens.rows.data_ptr(), tokens.positions.data_ptr(), count, heads, TYPES[out.dtype]
    tensors = out.data_ptr(), queries.data_ptr(), address(sinks), tokens.last_seen.data_ptr()
    call("paged_attention", _ATTENTION.pack(*paged, *tensors, value_size, invariance.required(), scale, soft_cap or 0))
    return out


@once_per_object
def _describe(cache: PagedKV) -> bytes:
    tensors = map(address, (cache.keys, cache.values, cache.scales, cache.page_table))
    sizes = *cache.keys.shape[1:], cache.window or NO_WINDOW
    return _CACHE.pack(*tensors, cache.page_table.stride(0), CACHE_TYPES[cache.keys.dtype], *sizes)
