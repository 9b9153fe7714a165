"""Holds a RoPE kernel to the reference."""

import torch

from cypris_kernels.paged import PagedKV, Tokens
from cypris_kernels.rope import HeadNorm, rope_and_store_reference
from tests.support.compare import assert_lines_close


def check_rope_and_store(kernel, positions, heads, kv_heads, head_size, normed, dtype):
    """`positions` are those of a run in row 1; row 0 has one token, at 40. Returns the keys and values."""
    tokens = Tokens(torch.tensor([1] * len(positions) + [0]).int(), torch.tensor([*positions, 40]).int())
    table = torch.tensor([[0, 0, 4], [3, 1, 0]]).int()
    qkv = torch.randn(len(positions) + 1, (heads + 2 * kv_heads) * head_size).to(dtype)
    angles = torch.randn(48, head_size)
    norm = HeadNorm(*torch.randn(2, head_size).to(dtype), 0.1) if normed else None
    actual, expected = torch.zeros(2, 2, 5, kv_heads, 16, head_size, dtype=dtype)
    assert_lines_close(
        kernel(qkv, angles, norm, tokens, PagedKV(*actual, table)),
        rope_and_store_reference(qkv, angles, norm, tokens, PagedKV(*expected, table)),
    )
    assert_lines_close(actual, expected)
    return actual
