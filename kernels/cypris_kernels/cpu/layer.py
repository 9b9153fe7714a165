"""The calls into layer.c."""

import struct
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from cypris_kernels.cpu import TYPES, address, call
from cypris_kernels.paged import PagedKV, Tokens

if TYPE_CHECKING:
    from cypris_kernels.rope import HeadNorm

NO_WINDOW = 2**31

_NORM, _ROPE, _ATTENTION = struct.Struct("7q d"), struct.Struct("13q 5q d"), struct.Struct("13q 2q d")


def add_rms_norm_cpu(stream: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
    assert stream.is_contiguous() and weight.dtype == stream.dtype
    out = torch.empty_like(stream)
    tensors = out.data_ptr(), stream.data_ptr(), address(update), weight.data_ptr()
    call("add_rms_norm", _NORM.pack(*tensors, TYPES[stream.dtype], *stream.shape, eps))
    return out


def rope_and_store_cpu(qkv: Tensor, angles: Tensor, norm: "HeadNorm | None", tokens: Tokens, cache: PagedKV) -> Tensor:
    (count, width), (_, kv_heads, _, head_size) = qkv.shape, cache.keys.shape
    queries = qkv.new_empty(count, width // head_size - 2 * kv_heads, head_size)
    gains = (norm.query.data_ptr(), norm.key.data_ptr(), norm.eps) if norm else (0, 0, 0.0)
    tensors = queries.data_ptr(), qkv.data_ptr(), angles.data_ptr()
    call("rope_and_store", _ROPE.pack(*_describe(queries, tokens, cache), *tensors, *gains))
    return queries


def paged_attention_cpu(queries: Tensor, scale: float, tokens: Tokens, cache: PagedKV) -> Tensor:
    out = torch.empty_like(queries := queries.contiguous())
    job = _ATTENTION.pack(*_describe(queries, tokens, cache), out.data_ptr(), queries.data_ptr(), scale)
    call("paged_attention", job)
    return out


def _describe(queries: Tensor, tokens: Tokens, cache: PagedKV) -> tuple[int, ...]:
    """The fields of a Paged."""
    (count, heads, head_size), (_, kv_heads, page_size, _) = queries.shape, cache.keys.shape
    return (
        tokens.rows.data_ptr(),
        tokens.positions.data_ptr(),
        cache.page_table.data_ptr(),
        cache.keys.data_ptr(),
        cache.values.data_ptr(),
        count,
        cache.page_table.stride(0),
        TYPES[queries.dtype],
        heads,
        kv_heads,
        page_size,
        head_size,
        cache.window or NO_WINDOW,
    )
