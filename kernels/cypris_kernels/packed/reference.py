"""Packed matrices in plain torch: the kernels' oracle, and the path where no kernel applies."""

import torch
from torch import Tensor

from cypris_kernels.activation import silu_gate_reference
from cypris_kernels.packed.layout import STEP, UNUSED, Packed

UNPACKED_AT_ONCE = 2**22  # Weights. A whole head in float32 would take gigabytes.


def dequantize_reference(weight: Packed) -> Tensor:
    """[rows, inputs] float32."""
    layout, (codes, scales, shifts, steps, tables) = weight.layout, weight.read()
    group_of_step = torch.arange(0, layout.columns, STEP, device=codes.device) // layout.group

    def by_step(part: Tensor) -> Tensor:
        return part[:, group_of_step].float()

    if tables is not None:
        values = tables.float().expand(len(codes), -1).gather(1, codes.long())
    elif layout.bits == 8:
        values = codes.view(torch.float8_e4m3fn if layout.kind == "float8" else torch.int8).float()
    else:
        values = codes.float() - (0 if layout.shift == "offsets" else 2 ** (layout.bits - 1))
    values, scale = values.view(len(codes), -1, STEP), by_step(scales)
    if steps is not None:
        scale *= steps & 15 if layout.shift == "offsets" else steps.view(torch.int8)
    if shifts is not None and layout.shift == "zeros":
        values -= by_step(shifts)[:, :, None]
    values *= scale[:, :, None]
    if shifts is not None and layout.shift == "offsets":
        values += (by_step(shifts) * (1 if steps is None else steps >> 4))[:, :, None]
    if weight.order is None:
        return values.flatten(1)
    spare = layout.inputs  # The padding lands in one more column, which is then cut off.
    places = weight.order.long().masked_fill(weight.order == UNUSED, spare)
    return values.new_empty(len(codes), spare + 1).index_copy_(1, places, values.flatten(1))[:, :spare]


def packed_linear_reference(x: Tensor, weight: Packed, bias: Tensor | None, gated: bool) -> Tensor:
    wide, rows = x.float(), max(1, UNPACKED_AT_ONCE // weight.layout.columns)
    pieces = [wide @ dequantize_reference(weight[first : first + rows]).T for first in range(0, len(weight), rows)]
    out = torch.cat(pieces, dim=1) if bias is None else torch.cat(pieces, dim=1) + bias
    return (silu_gate_reference(out) if gated else out).to(x.dtype)
