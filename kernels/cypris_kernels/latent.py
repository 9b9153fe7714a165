"""From the projections of latent attention to `paged_attention`'s inputs: norm, rotary embedding, and the KV write."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from cypris_kernels import card, invariance
from cypris_kernels.card import await_inputs
from cypris_kernels.cpu.matmul import linear_cpu
from cypris_kernels.float8 import float8_of, narrow
from cypris_kernels.norm import add_norm_reference
from cypris_kernels.paged import PagedKV, Tokens
from cypris_kernels.rope import HEADS_PER_PROGRAM, rotate_reference

PRODUCT_BLOCK = 64


class LatentInputs(NamedTuple):
    queries: Tensor  # [tokens, heads, plain + rotary], contiguous.
    lines: Tensor  # [tokens, latent + rotary], contiguous.
    gain: Tensor  # [latent], of the latent's RMS norm.
    eps: float
    angles: Tensor  # [positions, rotary] float32: cosines, then sines.
    interleaved: bool  # Whether neighbouring lanes form a pair, or those half the rotary lanes apart.


def multiply_heads(out: Tensor, x: Tensor, weights: Tensor) -> None:
    """Each head of x [tokens, heads, inputs] times its own of weights [heads, inputs, outputs]. All may be views."""
    if x.is_cuda and invariance.required():
        multiply_heads_triton(out, x, weights)
    elif x.is_cuda:
        torch.bmm(x.transpose(0, 1), weights, out=out.transpose(0, 1))
    elif invariance.required():
        for head, matrix in enumerate(weights):
            out[:, head] = linear_cpu(x[:, head], matrix.T, None, False)
    else:  # Most CPUs are slow in 16 bits.
        out.copy_(torch.bmm(x.transpose(0, 1).float(), weights.float()).transpose(0, 1))


def multiply_heads_triton(out: Tensor, x: Tensor, weights: Tensor) -> None:
    """Its sums have one order. The lanes of out and of x are adjacent."""
    heads, inputs, outputs = weights.shape
    grid = triton.cdiv(len(x), PRODUCT_BLOCK), triton.cdiv(outputs, PRODUCT_BLOCK), heads
    strides = *out.stride()[:2], *x.stride()[:2], *weights.stride()
    _multiply_heads[grid](out, x, weights, len(x), inputs, outputs, *strides, PRODUCT_BLOCK, **card.early_launch())


@triton.jit(do_not_specialize=["tokens"])
def _multiply_heads(
    out: tl.tensor,
    x: tl.tensor,
    weights: tl.tensor,
    tokens: int,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    OUT_TOKEN: tl.constexpr,  # Strides, up to BLOCK.
    OUT_HEAD: tl.constexpr,
    X_TOKEN: tl.constexpr,
    X_HEAD: tl.constexpr,
    WEIGHT_HEAD: tl.constexpr,
    WEIGHT_INPUT: tl.constexpr,
    WEIGHT_OUTPUT: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_inputs(EARLY)
    token = (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)).to(tl.int64)[:, None]
    output, head = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[None, :], tl.program_id(2)
    lines, columns = x + token * X_TOKEN + head * X_HEAD, weights + head * WEIGHT_HEAD + output * WEIGHT_OUTPUT
    total = tl.zeros([BLOCK, BLOCK], tl.float32)
    for first in range(0, INPUTS, BLOCK // 2):
        lanes = first + tl.arange(0, BLOCK // 2)
        part = tl.load(lines + lanes[None, :], (token < tokens) & (lanes < INPUTS)[None, :], 0.0)
        factors = tl.load(columns + lanes[:, None] * WEIGHT_INPUT, (lanes < INPUTS)[:, None] & (output < OUTPUTS), 0.0)
        total = tl.dot(part, factors, total, input_precision="ieee")
    tl.store(out + token * OUT_TOKEN + head * OUT_HEAD + output, total, (token < tokens) & (output < OUTPUTS))


def store_latents(absorbed: Tensor, inputs: LatentInputs, tokens: Tokens, cache: PagedKV) -> None:
    """Write the lines to the cache, and the queries' rotary lanes to the last of `absorbed`.

    That is [tokens, heads, latent + rotary]. In both, the first halves of the rotated pairs come before the second.
    """
    (store_latents_triton if absorbed.is_cuda else store_latents_reference)(absorbed, inputs, tokens, cache)


def store_latents_reference(absorbed: Tensor, inputs: LatentInputs, tokens: Tokens, cache: PagedKV) -> None:
    rotary, page_size, lines = cache.rotary, cache.keys.shape[2], inputs.lines[:, None]
    pairs = torch.cat([lines[..., -rotary:], inputs.queries[..., -rotary:]], dim=1)
    halves = torch.cat([pairs[..., ::2], pairs[..., 1::2]], dim=-1) if inputs.interleaved else pairs
    rotated = rotate_reference(halves, inputs.angles[tokens.positions, None], interleaved=False)
    absorbed[..., -rotary:] = rotated[:, 1:]
    normed = add_norm_reference(lines[..., :-rotary].float(), None, inputs.gain, inputs.eps)
    pages, slots = cache.page_table[tokens.rows, tokens.positions // page_size], tokens.positions % page_size
    sound = normed.isfinite().all(-1, keepdim=True)  # See `PagedKV`. Only the rotary lanes are no value.
    line = torch.cat([normed.where(sound, 0), rotated[:, :1].where(sound, torch.nan)], dim=-1)
    cache.keys[pages, :, slots] = cache.encode(0, line)


def store_latents_triton(absorbed: Tensor, inputs: LatentInputs, tokens: Tokens, cache: PagedKV) -> None:
    (count, heads, query_size), (_, _, page_size, latent) = inputs.queries.shape, cache.values.shape
    _store_latents[(count, 1 + triton.cdiv(heads, HEADS_PER_PROGRAM))](
        absorbed,
        cache.viewed(float8_as=torch.uint8)[0],
        cache.scales,
        tokens.rows,
        tokens.positions,
        cache.page_table,
        cache.page_table.stride(0),
        *inputs,
        HEADS=heads,
        QUERY_SIZE=query_size,
        LATENT=latent,
        ROTARY=cache.rotary,
        PAGE=page_size,
        FLOAT8=float8_of(cache.keys.dtype),
        BLOCK_HEADS=HEADS_PER_PROGRAM,
        BLOCK_LATENT=triton.next_power_of_2(latent),
        BLOCK_HALF=triton.next_power_of_2(cache.rotary // 2),
        **card.early_launch(),
    )


@triton.jit(do_not_specialize=["table_stride", "cache_scales"])
def _store_latents(
    absorbed: tl.tensor,
    cache: tl.tensor,
    cache_scales: tl.tensor,  # Or None.
    rows: tl.tensor,
    positions: tl.tensor,
    page_table: tl.tensor,
    table_stride: int,
    queries: tl.tensor,
    lines: tl.tensor,
    gain: tl.tensor,
    eps: float,
    angles: tl.tensor,
    INTERLEAVED: tl.constexpr,
    HEADS: tl.constexpr,
    QUERY_SIZE: tl.constexpr,
    LATENT: tl.constexpr,
    ROTARY: tl.constexpr,
    PAGE: tl.constexpr,
    FLOAT8: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_LATENT: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A token's first program takes its line, and each of the others some of its query heads."""
    HALF: tl.constexpr = ROTARY // 2
    token, pair = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_HALF)[None, :]
    position = tl.load(positions + token)
    page = tl.load(page_table + tl.load(rows + token) * table_stride + position // PAGE).to(tl.int64)
    cos = tl.load(angles + position.to(tl.int64) * ROTARY + pair, pair < HALF)
    sin = tl.load(angles + position.to(tl.int64) * ROTARY + HALF + pair, pair < HALF)
    await_inputs(EARLY)
    if tl.program_id(1) == 0:
        line, slot = lines + token * (LATENT + ROTARY), cache + (page * PAGE + position % PAGE) * (LATENT + ROTARY)
        lane = tl.arange(0, BLOCK_LATENT)
        latent = tl.load(line + lane, lane < LATENT, 0.0).to(tl.float32)
        squares = tl.sum(latent * latent)
        latent *= tl.rsqrt(squares / LATENT + eps) * tl.load(gain + lane, lane < LATENT).to(tl.float32)
        key = _rotated(line + LATENT, pair, pair < HALF, cos, sin, HALF, INTERLEAVED)
        sound = squares < float("inf")
        latent, key = tl.where(sound, latent, 0.0), (tl.where(sound, key[0], float("nan")), key[1])
        tl.store(slot + lane, _encoded(latent, cache_scales, FLOAT8), lane < LATENT)
        tl.store(slot + LATENT + pair, _encoded(key[0], cache_scales, FLOAT8), pair < HALF)
        tl.store(slot + LATENT + HALF + pair, _encoded(key[1], cache_scales, FLOAT8), pair < HALF)
    else:
        head = ((tl.program_id(1) - 1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None]
        inside, source = (head < HEADS) & (pair < HALF), queries + (token * HEADS + head + 1) * QUERY_SIZE - ROTARY
        first, second = _rotated(source, pair, inside, cos, sin, HALF, INTERLEAVED)
        target = absorbed + (token * HEADS + head) * (LATENT + ROTARY) + LATENT + pair
        tl.store(target, first, inside)
        tl.store(target + HALF, second, inside)


@triton.jit
def _rotated(
    source: tl.tensor,
    pair: tl.tensor,
    inside: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    HALF: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tl.tuple:
    source += pair * (2 if INTERLEAVED else 1)
    first = tl.load(source, inside).to(tl.float32)
    second = tl.load(source + (1 if INTERLEAVED else HALF), inside).to(tl.float32)
    return first * cos - second * sin, second * cos + first * sin


@triton.jit
def _encoded(x: tl.tensor, cache_scales: tl.tensor, FLOAT8: tl.constexpr) -> tl.tensor:
    if FLOAT8 is not None:
        x = narrow(x * tl.div_rn(1.0, tl.load(cache_scales)), FLOAT8)
    return x
