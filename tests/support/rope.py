"""Holds a RoPE kernel to the reference."""

import torch

from cypris_kernels.norm import LAYER, RMS, NormStyle
from cypris_kernels.paged import PagedKV, Tokens
from cypris_kernels.rope import HeadNorm, rope_and_store_reference
from tests.support.compare import assert_lines_close
from tests.support.paged import random_scales

VARIANTS = {
    "plain": {},
    "normed": {"style": RMS},
    "gemma 3": {"style": NormStyle(plus_one=True)},
    "command-r+": {"style": LAYER, "per_head": True, "interleaved": True},
    "persimmon": {"style": LAYER, "biased": True, "turning": 24},
    "interleaved in part": {"interleaved": True, "turning": 16},
    "no turning": {"turning": 0},
}


def random_head_norm(heads, kv_heads, head_size, dtype, style=None, per_head=False, biased=False):
    gains = [torch.randn((count, head_size) if per_head else head_size).to(dtype) for count in (heads, kv_heads)]
    return style and HeadNorm(*gains, 0.1, style, *(map(torch.randn_like, gains) if biased else ()))


def check_rope_and_store(kernel, positions, heads, kv_heads, head_size, dtype, turning=None, interleaved=False, **norm):
    """`positions` are those of a run in row 1; row 0 has one token, at 40. Returns the keys and values."""
    tokens = Tokens(torch.tensor([1] * len(positions) + [0]).int(), torch.tensor([*positions, 40]).int())
    table = torch.tensor([[0, 0, 4], [3, 1, 0]]).int()
    qkv = torch.randn(len(positions) + 1, (heads + 2 * kv_heads) * head_size).to(dtype) + 0.5
    angles = None if turning == 0 else torch.randn(48, turning or head_size)
    norm = random_head_norm(heads, kv_heads, head_size, dtype, **norm)
    actual, expected = torch.zeros(2, 2, 5, kv_heads, 16, head_size, dtype=dtype)
    assert_lines_close(
        kernel(qkv, angles, norm, tokens, PagedKV(*actual, table), interleaved),
        rope_and_store_reference(qkv, angles, norm, tokens, PagedKV(*expected, table), interleaved),
    )
    assert_lines_close(actual, expected)
    return actual


def check_angle_lines(kernel, dtype):
    """Tokens turn by the lines that they name, as if those were their positions', and are stored by position."""
    rows, positions, lines = torch.zeros(4).int(), torch.arange(14, 18).int(), torch.tensor([2, 0, 29, 2]).int()
    qkv, angles, table = torch.randn(4, 7 * 64).to(dtype), torch.randn(30, 48), torch.tensor([[2, 0]]).int()
    by_position = torch.cat([torch.zeros(14, 48), angles[lines]])
    actual, expected = torch.zeros(2, 2, 3, 2, 16, 64, dtype=dtype)
    assert_lines_close(
        kernel(qkv, angles, None, Tokens(rows, positions, angle_lines=lines), PagedKV(*actual, table)),
        rope_and_store_reference(qkv, by_position, None, Tokens(rows, positions), PagedKV(*expected, table)),
    )
    assert_lines_close(actual, expected)


def check_float8_store(kernel, heads, kv_heads, head_size, dtype, float8):
    """Against the float32 cache that the reference writes: each head's keys and values have their own scale."""
    tokens, table = Tokens(torch.zeros(3).int(), torch.arange(15, 18).int()), torch.tensor([[2, 0]]).int()
    qkv, angles = torch.randn(3, (heads + 2 * kv_heads) * head_size).to(dtype), torch.randn(18, head_size) / 2
    plain, scales = torch.zeros(2, 3, kv_heads, 16, head_size), random_scales(kv_heads)
    actual = plain.to(float8)
    assert_lines_close(
        kernel(qkv, angles, None, tokens, PagedKV(*actual, table, scales=scales)),
        rope_and_store_reference(qkv.float(), angles, None, tokens, PagedKV(*plain, table)),
    )
    exact = plain / scales[:, None, :, None, None]
    least_error = (exact.to(float8).float() - exact).abs()
    assert ((actual.float() - exact).abs() <= least_error + 1e-4 * exact.abs()).all()


def check_float8_rounding(kernel, float8):
    """Every code, every tie and its neighbours, and all that lies beyond the type, as torch casts them."""
    codes = torch.arange(128, dtype=torch.uint8).view(float8).float()
    ties = (codes[1:] + codes[:-1]) / 2
    x = torch.cat([codes, ties, ties * (1 + 2**-22), ties * (1 - 2**-22), torch.tensor([1e-30, 1e38, torch.inf])])
    x = torch.stack([x, -x]).view(8, 1, 128)
    largest = torch.finfo(float8).max
    expected = x.clamp(-largest, largest).to(float8).float()

    cache = PagedKV(*torch.zeros(2, 1, 1, 16, 128).to(float8), torch.zeros(1, 1).int(), scales=torch.ones(2, 1))
    qkv = torch.cat([torch.zeros(8, 2, 128), x], dim=1).flatten(1)
    kernel(qkv, torch.ones(8, 128), None, Tokens(torch.zeros(8).int(), torch.arange(8).int()), cache)
    keys, values = (part[0, 0, :8, None].float() for part in (cache.keys, cache.values))
    torch.testing.assert_close(values + keys, expected, rtol=0, atol=0, equal_nan=True)  # A NaN may move to the key.
