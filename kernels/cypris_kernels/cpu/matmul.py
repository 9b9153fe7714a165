"""The calls into matmul.c and float_matmul.c."""

import struct
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from cypris_kernels import invariance
from cypris_kernels.cpu import TYPES, address, call, once_per_object

if TYPE_CHECKING:
    from cypris_kernels.packed.layout import Packed

# As in weights.h.
BLOCK = 32
KINDS = {"float8": 4, "table": 5, "row tables": 5}
INTEGERS = {8: 3, 2: 6, 3: 7, 4: 8, 5: 9, 6: 10}
SHIFTS = {None: 0, "zeros": 1, "offsets": 2}
MANY_TOKENS = 128  # They pay for transposing the weights.

_MATRIX, _PLAIN_MATRIX = struct.Struct("15q"), struct.Struct("5q 80x")
_PRODUCT, _LOOK_UP = struct.Struct("120s 8q"), struct.Struct("120s 4q")
_RUNS, _FLOATS = struct.Struct("3q"), struct.Struct("7q")


class Runs(NamedTuple):
    """Makes a product one of several experts, each with an equal run of the rows and its own run of the tokens."""

    tokens: Tensor  # [experts] int64: how many.
    orders: Tensor | None  # [experts, columns] int32, in place of the matrix's order.


def linear_cpu(
    x: Tensor, weight: "Tensor | Packed", bias: Tensor | None, gated: bool, runs: Runs | None = None
) -> Tensor:
    if isinstance(weight, Tensor):
        (rows, inputs), weight = weight.shape, weight.contiguous()
        matrix = _PLAIN_MATRIX.pack(TYPES[weight.dtype], rows, inputs, inputs + -inputs % BLOCK, weight.data_ptr())
    else:
        rows, inputs, matrix = weight.low.shape[0], weight.layout.inputs, _describe(weight)
    (tokens, width), x = x.shape, x.contiguous()
    assert width == inputs
    bias, bias_type = (None, 0) if bias is None else (bias.contiguous(), TYPES[bias.dtype])
    out = x.new_empty((tokens, (rows if runs is None else rows // len(runs.tokens)) >> gated))
    invariant = invariance.required()
    has_many = tokens >= MANY_TOKENS and runs is None and not gated and not invariant
    if has_many and isinstance(weight, Tensor) and x.dtype == weight.dtype == torch.float32 and not bias_type:
        call("multiply_floats", _FLOATS.pack(*map(address, (out, x, weight, bias)), tokens, rows, inputs))
        return out
    tensors = out.data_ptr(), x.data_ptr(), address(bias)
    job = _PRODUCT.pack(matrix, *tensors, TYPES[x.dtype], bias_type, tokens, gated, invariant)
    if runs is not None:
        job += _RUNS.pack(runs.tokens.data_ptr(), address(runs.orders), len(runs.tokens))
    if tokens and not call("multiply" if runs is None else "multiply_experts", job):
        raise MemoryError("no room for a product's activations")
    return out


def look_up_cpu(table: "Packed", rows: Tensor, dtype: torch.dtype) -> Tensor:
    rows, count = rows.long().contiguous(), rows.numel()
    out = rows.new_empty(count, table.layout.inputs, dtype=dtype)
    if not call("look_up", _LOOK_UP.pack(_describe(table), out.data_ptr(), rows.data_ptr(), TYPES[dtype], count)):
        raise IndexError(f"the table has only {len(table)} rows")
    return out


@once_per_object
def _describe(weight: "Packed") -> bytes:
    layout = weight.layout
    return _MATRIX.pack(
        KINDS.get(layout.kind) or INTEGERS[layout.bits],
        *(len(weight), layout.inputs, layout.columns),
        *map(address, (weight.low, weight.high, weight.scales, weight.shifts, weight.steps, weight.tables)),
        address(weight.order),
        *(layout.group, TYPES[layout.scale_dtype], SHIFTS[layout.shift], layout.kind == "row tables"),
    )
