"""RMS norm, fused with the residual addition before it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from cypris_kernels import card, cpu
from cypris_kernels.card import await_inputs
from cypris_kernels.cpu.layer import add_rms_norm_cpu


def add_rms_norm(stream: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
    """Add `update` to the residual `stream` in place, and return its norm. Both are [tokens, width]."""
    if cpu.takes(stream):
        return add_rms_norm_cpu(stream, update, weight, eps)
    return (add_rms_norm_triton if stream.is_cuda else add_rms_norm_reference)(stream, update, weight, eps)


def add_rms_norm_reference(stream: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
    if update is not None:
        stream += update
    exact = stream.float()
    return (exact * torch.rsqrt(exact.square().mean(-1, keepdim=True) + eps)).to(stream.dtype) * weight


def add_rms_norm_triton(stream: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
    tokens, width = stream.shape
    out = torch.empty_like(stream)
    block = triton.next_power_of_2(width)
    _add_rms_norm[(tokens,)](
        out, stream, update, weight, eps, width, block, num_warps=min(max(block // 512, 1), 8), **card.early_launch()
    )
    return out


@triton.jit
def _add_rms_norm(
    out: tl.tensor,
    stream: tl.tensor,
    update: tl.tensor,  # Or None.
    weight: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gain = tl.load(weight + columns, inside)
    await_inputs(EARLY)
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns
    x = tl.load(stream + offsets, inside, 0.0).to(tl.float32)
    if update is not None:
        total = (x + tl.load(update + offsets, inside, 0.0).to(tl.float32)).to(gain.dtype)
        tl.store(stream + offsets, total, inside)
        x = total.to(tl.float32)
    normed = (x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps)).to(gain.dtype)
    tl.store(out + offsets, normed.to(tl.float32) * gain.to(tl.float32), inside)
