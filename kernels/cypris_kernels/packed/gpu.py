"""Chooses the kernel for a packed product on a GPU."""

import math

import torch
from torch import Tensor

from cypris_kernels import card, invariance
from cypris_kernels.activation import silu_gate_triton
from cypris_kernels.packed.decode import dequantize_triton
from cypris_kernels.packed.hopper import hopper_linear
from cypris_kernels.packed.inputs import narrow_triton, reorder_triton
from cypris_kernels.packed.layout import Packed
from cypris_kernels.packed.matrix import MOST_TOKENS, matrix_linear
from cypris_kernels.packed.parts import form_of
from cypris_kernels.packed.tiles import hopper_tile, vector_tile
from cypris_kernels.packed.vector import vector_linear

UNPACKED_AT_ONCE = 2**25  # Weights. It bounds the scratch memory of a product by cuBLAS.


def packed_linear_triton(
    x: Tensor, weight: Packed, bias: Tensor | None, gated: bool, out: Tensor | None = None
) -> Tensor:
    """`out`, if given, is some columns of a wider tensor. It cannot be gated."""
    layout, half = weight.layout, x.element_size() == 2
    result = x.new_empty(len(x), len(weight) // 2 if gated else len(weight)) if out is None else out
    if weight.order is not None:
        x = reorder_triton(x, weight.order)
    on_hopper = suits_hopper(weight, half)
    sizes = (len(x), len(weight), layout.columns, layout.bits)
    intricate = layout.stepped or layout.shift == "offsets" or layout.bits not in (4, 8) or layout.kind == "table"
    if half and len(x) == 1 and card.current().nvidia and not invariance.required():
        vector_linear(result, x, weight, bias, gated, vector_tile(len(weight), layout.columns, layout.bits))
    elif on_hopper and layout.activation_peak and (tile := hopper_tile(*sizes, narrow=True)):
        dtype = torch.float8_e4m3fn if layout.kind == "float8" else torch.int8
        hopper_linear(result, *narrow_triton(x, dtype, layout.activation_peak), weight, bias, gated, tile)
    elif on_hopper and (tile := hopper_tile(*sizes, narrow=False, intricate=intricate)):
        hopper_linear(result, x, None, weight, bias, gated, tile)
    elif _needs_no_cublas(len(x), half):
        matrix_linear(result, x, weight, bias, gated)
    elif gated:
        return silu_gate_triton(_unpack_and_multiply(x.new_empty(len(x), len(weight)), x, weight, bias))
    else:
        _unpack_and_multiply(result, x, weight, bias)
    return result


def most_launches(tokens: int, weight: Packed, half: bool) -> int:
    """Of `packed_linear_triton`, without calling it. Each takes memory in a CUDA graph."""
    layout, narrow = weight.layout, bool(weight.layout.activation_peak)
    preparing = (weight.order is not None) + narrow
    if _needs_no_cublas(tokens, half):
        return preparing + 1
    if suits_hopper(weight, half) and hopper_tile(tokens, len(weight), layout.columns, layout.bits, narrow=narrow):
        return preparing + 1
    return preparing + 2 * math.ceil(len(weight) / _rows_at_once(weight)) + 1


def suits_hopper(weight: Packed, half: bool) -> bool:
    return half and card.current().hopper and not form_of(weight).LOOKS_UP


def _needs_no_cublas(tokens: int, half: bool) -> bool:
    return (half and tokens <= MOST_TOKENS) or invariance.required()


def _rows_at_once(weight: Packed) -> int:
    return max(1, UNPACKED_AT_ONCE // (weight.layout.columns * 256)) * 256


def _unpack_and_multiply(out: Tensor, x: Tensor, weight: Packed, bias: Tensor | None) -> Tensor:
    at_once = _rows_at_once(weight)
    for first in range(0, len(weight), at_once):
        rows = slice(first, first + at_once)
        torch.mm(x, dequantize_triton(weight[rows], x.dtype).T, out=out[:, rows])
    return out if bias is None else out.add_(bias)
