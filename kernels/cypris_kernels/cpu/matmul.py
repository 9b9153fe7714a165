"""The calls into matmul.c."""

import struct
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from cypris_kernels.cpu import TYPES, address, call

if TYPE_CHECKING:
    from cypris_kernels.packed.layout import Packed

BLOCK = 32
KINDS = {"float8": 4, "table": 5, "row tables": 5}
INTEGERS = {8: 3, 2: 6, 3: 7, 4: 8, 5: 9, 6: 10}
SHIFTS = {None: 0, "zeros": 1, "offsets": 2}

_PRODUCT, _LOOK_UP = struct.Struct("15q 7q"), struct.Struct("15q 4q")


def linear_cpu(x: Tensor, weight: "Tensor | Packed", bias: Tensor | None, gated: bool) -> Tensor:
    matrix, (tokens, inputs), x = _describe(weight), x.shape, x.contiguous()
    _, rows, weight_inputs = matrix[:3]
    assert inputs == weight_inputs
    bias, bias_type = (None, 0) if bias is None else (bias.contiguous(), TYPES[bias.dtype])
    out = x.new_empty(tokens, rows >> gated)
    job = _PRODUCT.pack(*matrix, out.data_ptr(), x.data_ptr(), address(bias), TYPES[x.dtype], bias_type, tokens, gated)
    if tokens and not call("multiply", job):
        raise MemoryError("no room for a product's activations")
    return out


def look_up_cpu(table: "Packed", rows: Tensor, dtype: torch.dtype) -> Tensor:
    rows, count = rows.long().contiguous(), rows.numel()
    out = rows.new_empty(count, table.layout.inputs, dtype=dtype)
    if not call("look_up", _LOOK_UP.pack(*_describe(table), out.data_ptr(), rows.data_ptr(), TYPES[dtype], count)):
        raise IndexError(f"the table has only {len(table)} rows")
    return out


def _describe(weight: "Tensor | Packed") -> tuple[int, ...]:
    """The fields of a Matrix."""
    if isinstance(weight, Tensor):
        assert weight.is_contiguous()
        rows, inputs = weight.shape
        return TYPES[weight.dtype], rows, inputs, inputs + -inputs % BLOCK, BLOCK, 0, 0, 0, weight.data_ptr(), *(0,) * 6
    layout = weight.layout
    return (
        KINDS.get(layout.kind) or INTEGERS[layout.bits],
        weight.low.shape[0],
        layout.inputs,
        layout.columns,
        layout.group,
        TYPES[layout.scale_dtype],
        SHIFTS[layout.shift],
        layout.kind == "row tables",
        *map(
            address, (weight.low, weight.high, weight.scales, weight.shifts, weight.steps, weight.tables, weight.order)
        ),
    )
