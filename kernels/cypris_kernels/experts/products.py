"""What the products of few and of many tokens share: their operands, and how they end."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from cypris_kernels import card
from cypris_kernels.card import await_inputs
from cypris_kernels.experts.weights import Clamp, Experts, Projection
from cypris_kernels.packed.inputs import BLOCK
from cypris_kernels.packed.layout import UNUSED
from cypris_kernels.packed.parts import Form, Parts, form_of, parts_of


class Product(NamedTuple):
    """All that a kernel knows of a product when it is compiled."""

    OUTPUTS: int  # For each pair.
    COLUMNS: int
    FORM: Form | None  # None for plain weights.
    GATED: bool  # Whether an expert has twice as many rows as outputs: the gate's, and then the up projection's.
    CLAMP: Clamp | None
    FAN: int  # If the inputs have a line for each token, its pairs. 0 if they have one for each pair.


class Operands(NamedTuple):
    inputs: Tensor  # [tokens or pairs, COLUMNS]
    matrix: Tensor | Parts
    bias: Tensor | None
    gates: Tensor | None  # [pairs, OUTPUTS]: the gate's results, if this is an up projection on its own.


def prepare(
    x: Tensor,
    experts: Experts,
    projection: Projection,
    chosen: Tensor,
    gates: Tensor | None = None,
    lines: Tensor | None = None,  # Each pair's, if they are sorted.
    *,
    by_pair: bool = False,  # The kernel cannot take a line for each token.
) -> tuple[Operands, Product]:
    """x has a line for each pair if this is the down projection, and otherwise for each token."""
    weight, fan = projection.weight, 0 if projection is experts.down else chosen.shape[1]
    gated = len(experts.gate_up) == 1 and fan > 0
    if (orders := projection.all_orders) is not None or (by_pair and fan):
        x, fan = _spread(x, fan, chosen, lines, orders), 0
    matrix, form = (weight, None) if isinstance(weight, Tensor) else (parts_of(weight), form_of(weight))
    product = Product(len(weight) // experts.count >> gated, x.shape[1], form, gated, experts.clamp, fan)
    return Operands(x, matrix, projection.bias, gates), product


def _spread(x: Tensor, fan: int, chosen: Tensor, lines: Tensor | None, orders: Tensor | None) -> Tensor:
    """A line for each pair, with its columns in its expert's order."""
    pairs, columns = chosen.numel(), (x if orders is None else orders).shape[-1]
    out, stride = x.new_empty(pairs, columns), columns if orders is not None and orders.dim() == 2 else 0
    _spread_pairs[(pairs, triton.cdiv(columns, BLOCK))](
        out, x, chosen, lines, orders, stride, x.shape[1], columns, fan, UNUSED, BLOCK, **card.early_launch()
    )
    return out


@triton.jit
def _spread_pairs(
    out: tl.tensor,
    x: tl.tensor,
    chosen: tl.tensor,
    lines: tl.tensor,  # Or None.
    orders: tl.tensor,  # Or None.
    order_stride: int,
    inputs: int,
    columns: int,
    FAN: tl.constexpr,
    UNUSED: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_inputs(EARLY)
    pair, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    line = tl.load(lines + pair).to(tl.int64) if lines is not None else pair
    source, present = column, column < columns
    if orders is not None:
        source = tl.load(orders + tl.load(chosen + pair) * order_stride + column, present, UNUSED)
        present = source != UNUSED
    values = tl.load(x + (pair // FAN if FAN else line) * inputs + source, present, 0.0)
    tl.store(out + line * columns + column, values, column < columns)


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
