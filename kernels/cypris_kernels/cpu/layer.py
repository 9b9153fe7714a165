"""The calls into layer.c."""

import struct
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from cypris_kernels.cpu import TYPES, address, call, once_per_object
from cypris_kernels.paged import PagedKV, Tokens

if TYPE_CHECKING:
    from cypris_kernels.rope import HeadNorm

NO_WINDOW = 2**31

_CACHE = struct.Struct("9q")
_NORM, _ROPE, _ATTENTION = struct.Struct("7q d"), struct.Struct("72s 4q 5q d"), struct.Struct("72s 4q 2q d")


def add_rms_norm_cpu(stream: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
    assert stream.is_contiguous() and weight.dtype == stream.dtype
    out = torch.empty_like(stream)
    tensors = out.data_ptr(), stream.data_ptr(), address(update), weight.data_ptr()
    call("add_rms_norm", _NORM.pack(*tensors, TYPES[stream.dtype], *stream.shape, eps))
    return out


def rope_and_store_cpu(qkv: Tensor, angles: Tensor, norm: "HeadNorm | None", tokens: Tokens, cache: PagedKV) -> Tensor:
    (count, width), (_, kv_heads, _, head_size) = qkv.shape, cache.keys.shape
    heads = width // head_size - 2 * kv_heads
    queries = qkv.new_empty((count, heads, head_size))
    paged = _describe(cache), tokens.rows.data_ptr(), tokens.positions.data_ptr(), count, heads
    gains = (norm.query.data_ptr(), norm.key.data_ptr(), norm.eps) if norm else (0, 0, 0.0)
    call("rope_and_store", _ROPE.pack(*paged, queries.data_ptr(), qkv.data_ptr(), angles.data_ptr(), *gains))
    return queries


def paged_attention_cpu(queries: Tensor, scale: float, tokens: Tokens, cache: PagedKV) -> Tensor:
    count, heads, _ = queries.shape
    out = torch.empty_like(queries := queries.contiguous())
    paged = _describe(cache), tokens.rows.data_ptr(), tokens.positions.data_ptr(), count, heads
    call("paged_attention", _ATTENTION.pack(*paged, out.data_ptr(), queries.data_ptr(), scale))
    return out


@once_per_object
def _describe(cache: PagedKV) -> bytes:
    tensors = map(address, (cache.keys, cache.values, cache.page_table))
    sizes = *cache.keys.shape[1:], cache.window or NO_WINDOW
    return _CACHE.pack(*tensors, cache.page_table.stride(0), TYPES[cache.keys.dtype], *sizes)
