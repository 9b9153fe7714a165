"""What the products of few and of many tokens share: their operands, and how they end."""

import functools
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from cypris_kernels import card
from cypris_kernels.card import await_inputs
from cypris_kernels.experts.weights import Clamp, Experts, Projection
from cypris_kernels.packed.inputs import BLOCK, reorder_triton
from cypris_kernels.packed.layout import FLOAT4, UNUSED
from cypris_kernels.packed.parts import Form, Parts, form_of, parts_of


class Product(NamedTuple):
    """All that a kernel knows of a product when it is compiled."""

    OUTPUTS: int  # For each pair.
    COLUMNS: int
    FORM: Form | None  # None for plain weights.
    FLOAT4: float  # If the table is that of float4_e2m1 times a factor, the factor. Or 0.
    GATED: bool  # Whether an expert has twice as many rows as outputs: the gate's, and then the up projection's.
    CLAMP: Clamp | None
    FAN: int  # So many pairs in turn have the same line of inputs.


class Operands(NamedTuple):
    inputs: Tensor  # [pairs / FAN, COLUMNS]
    matrix: Tensor | Parts
    bias: Tensor | None
    gates: Tensor | None  # [pairs, OUTPUTS]: the gate's results, if this is an up projection on its own.


def prepare(
    x: Tensor, experts: Experts, projection: Projection, chosen: Tensor, gates: Tensor | None = None
) -> tuple[Operands, Product]:
    """x has a line for each token, or for each pair."""
    weight, gated = projection.weight, len(experts.gate_up) == 1 and projection is not experts.down
    matrix: Tensor | Parts
    if isinstance(weight, Tensor):
        matrix, form, float4 = weight, None, 0.0
    else:
        matrix, form, float4 = parts_of(weight), form_of(weight), _float4_factor(weight.layout.table)
        if projection.orders is not None:
            x = _reorder_by_expert(x, projection.orders, chosen)
        elif weight.order is not None:
            x = reorder_triton(x, weight.order)
    outputs, fan = len(weight) // experts.count >> gated, chosen.numel() // len(x)
    product = Product(outputs, x.shape[1], form, float4, gated, experts.clamp, fan)
    return Operands(x, matrix, projection.bias, gates), product


@functools.cache
def _float4_factor(table: tuple[float, ...]) -> float:
    """Working out such a table's entries is several times as fast as looking them up."""
    return next((factor for factor in (1.0, 2.0) if table == tuple(factor * entry for entry in FLOAT4)), 0.0)


def _reorder_by_expert(x: Tensor, orders: Tensor, chosen: Tensor) -> Tensor:
    pairs, columns = chosen.numel(), orders.shape[1]
    out = x.new_empty(pairs, columns)
    _reorder_pairs[(pairs, triton.cdiv(columns, BLOCK))](
        out, x, orders, chosen, x.shape[1], columns, pairs // len(x), UNUSED, BLOCK, **card.early_launch()
    )
    return out


@triton.jit
def _reorder_pairs(
    out: tl.tensor,
    x: tl.tensor,
    orders: tl.tensor,
    chosen: tl.tensor,
    inputs: int,
    columns: int,
    FAN: tl.constexpr,
    UNUSED: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_inputs(EARLY)
    pair, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    source = tl.load(orders + tl.load(chosen + pair) * columns + column, column < columns, UNUSED)
    values = tl.load(x + pair // FAN * inputs + source, source != UNUSED, 0.0)
    tl.store(out + pair * columns + column, values, column < columns)


@triton.jit
def small_float(words: tl.tensor, EXPONENT: tl.constexpr, MANTISSA: tl.constexpr) -> tl.tensor:
    """The float in each word's highest bits, as a float32 with the same fields: its exponent lacks the larger bias."""
    MASK: tl.constexpr = (2 ** (EXPONENT + MANTISSA) - 1 << 23 - MANTISSA) - 2**31
    return (words >> 8 - EXPONENT & MASK).to(tl.float32, bitcast=True)


@triton.jit
def add_bias(total: tl.tensor, operands: Operands, rows: tl.tensor) -> tl.tensor:
    return total + tl.load(operands.bias + rows).to(tl.float32) if operands.bias is not None else total


@triton.jit
def activate(gate: tl.tensor, up: tl.tensor, PRODUCT: tl.constexpr) -> tl.tensor:
    gate = gate.to(tl.float32)
    if PRODUCT.CLAMP is None:
        result = gate * tl.sigmoid(gate) * up
    else:  # A comparison keeps a NaN, which `minimum` would hide.
        LIMIT: tl.constexpr = PRODUCT.CLAMP.limit
        gate, up = tl.where(gate > LIMIT, LIMIT, gate), tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
        result = gate * tl.sigmoid(PRODUCT.CLAMP.slope * gate) * (up + 1)
    return result
