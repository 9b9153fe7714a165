"""RMS norm and layer norm, fused with the residual addition before them."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from cypris_kernels import card, cpu
from cypris_kernels.card import await_inputs
from cypris_kernels.cpu.layer import add_norm_cpu


class NormStyle(NamedTuple):
    centred: bool = False  # The mean is taken off first.
    plus_one: bool = False  # The gain is the weight plus 1, which 16 bits would round.


RMS, LAYER = NormStyle(), NormStyle(centred=True)


def add_norm(
    stream: Tensor,
    update: Tensor | None,
    weight: Tensor,
    eps: float,
    style: NormStyle = RMS,
    bias: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Add `update` to the residual `stream` in place, and return its norm. All are [tokens, width].

    `out` may be the stream itself.
    """
    if cpu.takes(stream):
        return add_norm_cpu(stream, update, weight, eps, style, bias, out)
    if stream.is_cuda:
        return add_norm_triton(stream, update, weight, eps, style, bias, out)
    normed = add_norm_reference(stream, update, weight, eps, style, bias)
    return normed if out is None else out.copy_(normed)


def add_norm_reference(
    stream: Tensor,
    update: Tensor | None,
    weight: Tensor,
    eps: float,
    style: NormStyle = RMS,
    bias: Tensor | None = None,
) -> Tensor:
    if update is not None:
        stream += update
    exact = stream.float()
    if style.centred:
        exact = exact - exact.mean(-1, keepdim=True)
    normed = exact * torch.rsqrt(exact.square().mean(-1, keepdim=True) + eps)
    if style == RMS and bias is None:  # Llama rounds before the gain, and the others after it.
        return normed.to(stream.dtype) * weight
    return (normed * (weight.float() + style.plus_one) + (0 if bias is None else bias)).to(stream.dtype)


def add_norm_triton(
    stream: Tensor,
    update: Tensor | None,
    weight: Tensor,
    eps: float,
    style: NormStyle = RMS,
    bias: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    tokens, width = stream.shape
    out = torch.empty_like(stream) if out is None else out
    block = triton.next_power_of_2(width)
    options = {"num_warps": min(max(block // 512, 1), 8), **card.early_launch()}
    _add_norm[(tokens,)](out, stream, update, weight, bias, eps, *style, width, block, **options)
    return out


@triton.jit
def _add_norm(
    out: tl.tensor,
    stream: tl.tensor,
    update: tl.tensor,  # Or None.
    weight: tl.tensor,
    bias: tl.tensor,  # Or None.
    eps: float,
    CENTRED: tl.constexpr,
    PLUS_ONE: tl.constexpr,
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
    if CENTRED:
        x = tl.where(inside, x - tl.sum(x) / WIDTH, 0.0)
    x *= tl.rsqrt(tl.sum(x * x) / WIDTH + eps)
    if not (CENTRED or PLUS_ONE) and bias is None:
        x = x.to(gain.dtype).to(tl.float32)
    x *= gain.to(tl.float32) + 1 if PLUS_ONE else gain.to(tl.float32)
    if bias is not None:
        x += tl.load(bias + columns, inside).to(tl.float32)
    tl.store(out + offsets, x, inside)
