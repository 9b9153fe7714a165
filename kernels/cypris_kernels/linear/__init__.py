"""Matrix products with unquantized weights.

With few tokens the product only streams the weights through the card once, and our kernel does that
with less start-up and tail than cuBLAS. With many, cuBLAS is as fast, unless an activation follows.
"""

import torch
from torch import Tensor

from cypris_kernels import cpu
from cypris_kernels.activation import silu_gate, silu_gate_reference
from cypris_kernels.cpu.matmul import linear_cpu
from cypris_kernels.linear.persistent import persistent_linear
from cypris_kernels.linear.streaming import streaming_linear
from cypris_kernels.linear.tiles import PersistentTile, StreamingTile, linear_tile

WIDEN_FROM_TOKENS = 8  # From here on, a CPU is faster converting 16-bit weights than multiplying in 16 bits.
WIDENED_AT_ONCE = 2**22  # Elements. A whole head in float32 would take gigabytes.


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, gated: bool = False) -> Tensor:
    """x [tokens, inputs] times weight [outputs, inputs] transposed. `gated` applies `silu_gate` to the result."""
    if cpu.takes(x):
        return linear_cpu(x, weight, bias, gated)
    return (linear_triton if x.is_cuda else linear_reference)(x, weight, bias, gated)


def linear_triton(x: Tensor, weight: Tensor, bias: Tensor | None, gated: bool) -> Tensor:
    match tile := linear_tile(len(x), weight, gated):
        case StreamingTile():
            return streaming_linear(x.contiguous(), weight, bias, gated, tile)
        case PersistentTile():
            return persistent_linear(x.contiguous(), weight, bias, gated, tile)
    return linear_reference(x, weight, bias, gated)


def linear_reference(x: Tensor, weight: Tensor, bias: Tensor | None, gated: bool) -> Tensor:
    if x.is_cpu and x.element_size() == 2 and len(x) >= WIDEN_FROM_TOKENS:
        wide, pieces = x.float(), weight.split(max(1, WIDENED_AT_ONCE // weight.shape[1]))
        out = torch.cat([wide @ piece.float().T for piece in pieces], dim=1)
        out = (out if bias is None else out + bias).to(x.dtype)
    else:
        out = torch.nn.functional.linear(x, weight, bias)
    return (silu_gate if x.is_cuda else silu_gate_reference)(out) if gated else out
