"""How a streaming product ends: its splits are added up, and the bias and the gate are applied."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

MOST_SPLIT_BLOCKS = 16384


@functools.cache
def arrivals_on(device: torch.device) -> Tensor:
    """Per block of outputs, how many of its splits have finished. All zero between launches."""
    return torch.zeros(MOST_SPLIT_BLOCKS, dtype=torch.int32, device=device)


@triton.jit
def weight_rows(outputs: tl.tensor, GATED: tl.constexpr, BLOCK_N: tl.constexpr) -> tl.tensor:
    """This program's rows. Gated, they alternate between gate and up, so that each pair meets in one program."""
    index = tl.minimum(tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N), outputs - 1)
    return (index // 2 + index % 2 * (outputs // 2) if GATED else index).to(tl.int64)


@triton.jit
def own_tokens(
    out: tl.tensor, x: tl.tensor, tokens: tl.tensor, out_width: tl.tensor, x_width: tl.tensor, BLOCK_M: tl.constexpr
) -> tl.tuple:
    """The first three, from this program's first token on. Only a product that is not split has several such blocks."""
    first = tl.program_id(2) * BLOCK_M
    return out + first.to(tl.int64) * out_width, x + first.to(tl.int64) * x_width, tokens - first


@triton.jit
def finish(
    out: tl.tensor,
    result: tl.tensor,  # [tokens of the tile, rows]
    bias: tl.tensor,  # Or None.
    rows: tl.tensor,
    tokens: tl.tensor,
    outputs: tl.tensor,
    GATED: tl.constexpr,
) -> None:
    if bias is not None:
        result += tl.load(bias + rows).to(tl.float32)[None, :]
    if GATED:
        gate, up = tl.split(tl.reshape(result, [result.shape[0], result.shape[1] // 2, 2]))
        result, outputs = gate * tl.sigmoid(gate) * up, outputs // 2
    token = tl.arange(0, result.shape[0])[:, None]
    column = (tl.program_id(0) * result.shape[1] + tl.arange(0, result.shape[1]))[None, :]
    tl.store(out + token * outputs + column, result, (token < tokens) & (column < outputs))


@triton.jit
def finish_split(
    out: tl.tensor,
    result: tl.tensor,
    bias: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    rows: tl.tensor,
    tokens: tl.tensor,
    outputs: tl.tensor,
    GATED: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """`finish`, for a grid of blocks by splits. The split that finishes last adds them all up, in a fixed order."""
    BLOCK_M: tl.constexpr = result.shape[0]
    BLOCK_N: tl.constexpr = result.shape[1]
    block, token = tl.program_id(0), tl.arange(0, BLOCK_M)[:, None]
    if SPLITS == 1:
        finish(out, result, bias, rows, tokens, outputs, GATED)
    else:
        slots = partials + (block * SPLITS * BLOCK_M + token) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
        tl.store(slots + tl.program_id(1) * BLOCK_M * BLOCK_N, result, token < tokens)
        tl.debug_barrier()
        if tl.atomic_add(arrivals + block, 1, sem="acq_rel") == SPLITS - 1:
            tl.store(arrivals + block, 0)
            merged = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
            for other in tl.static_range(SPLITS):
                merged += tl.load(slots + other * BLOCK_M * BLOCK_N, token < tokens, 0.0, cache_modifier=".cg")
            finish(out, merged, bias, rows, tokens, outputs, GATED)
