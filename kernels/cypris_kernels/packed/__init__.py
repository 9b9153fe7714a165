"""Matrix products and lookups with quantized weights, which stay packed."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cypris_kernels import cpu
from cypris_kernels.activation import silu_gate
from cypris_kernels.cpu.matmul import linear_cpu, look_up_cpu
from cypris_kernels.linear import linear
from cypris_kernels.packed.decode import dequantize_triton
from cypris_kernels.packed.gpu import packed_linear_triton
from cypris_kernels.packed.layout import Packed
from cypris_kernels.packed.reference import dequantize_reference, packed_linear_reference


def stacked_linear(x: Tensor, stack: Sequence[Tensor | Packed], bias: Tensor | None, gated: bool) -> Tensor:
    """`linear`, for a matrix whose rows are those of several in turn, each of them plain or packed."""
    if len(stack) == 1:
        return _multiply(x, stack[0], bias, gated)
    sizes = [len(weight) for weight in stack]
    out, biases = x.new_empty(len(x), sum(sizes)), [None] * len(stack) if bias is None else bias.split(sizes)
    for weight, own_bias, own_out in zip(stack, biases, out.split(sizes, dim=1), strict=True):
        if x.is_cuda and isinstance(weight, Packed):
            packed_linear_triton(x, weight, own_bias, False, own_out)
        else:
            own_out.copy_(_multiply(x, weight, own_bias, False))
    return silu_gate(out) if gated else out


def look_up(table: Tensor | Packed, rows: Tensor, dtype: torch.dtype) -> Tensor:
    """[len(rows), inputs]: some rows of an embedding table."""
    if isinstance(table, Tensor):
        return table[rows]
    if cpu.takes(rows):
        return look_up_cpu(table, rows, dtype)
    if rows.is_cuda and table.order is None:
        return dequantize_triton(table, dtype, rows)
    return dequantize_reference(table[rows]).to(dtype).contiguous()


def _multiply(x: Tensor, weight: Tensor | Packed, bias: Tensor | None, gated: bool) -> Tensor:
    if cpu.takes(x):
        return linear_cpu(x, weight, bias, gated)
    if isinstance(weight, Tensor):
        return linear(x, weight, bias, gated=gated)
    return (packed_linear_triton if x.is_cuda else packed_linear_reference)(x, weight, bias, gated)
