"""The experts' products for a few tokens, which hardly share an expert. They need no sorting.

A program has some rows of several sides. The sides are the gate and the up projection, or else a token's experts.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from cypris_kernels import card
from cypris_kernels.experts.products import Operands, Product, activate, add_bias
from cypris_kernels.experts.routing import Choice
from cypris_kernels.experts.tiles import Tile
from cypris_kernels.experts.units import row_products


def multiply_pairs(out: Tensor, operands: Operands, product: Product, chosen: Tensor, tile: Tile) -> None:
    """Pairs are the grid's first axis, so that two of the same expert meet its weights in the L2 cache."""
    _multiply_pairs[(len(out), triton.cdiv(product.OUTPUTS, tile.rows))](
        out, operands, chosen, product, tile.rows, tile.columns, num_warps=tile.warps, **card.early_launch()
    )


@triton.jit
def _multiply_pairs(
    out: tl.tensor,
    operands: Operands,
    chosen: tl.tensor,
    PRODUCT: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    if EARLY:  # The reverse of `await_inputs`: no later kernel starts before the routing has ended.
        gdc_wait()
        gdc_launch_dependents()
    OUTPUTS: tl.constexpr = PRODUCT.OUTPUTS
    SIDES: tl.constexpr = 1 + PRODUCT.GATED
    pair, outputs = tl.program_id(0), tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    sides = tl.load(chosen + pair).to(tl.int64) * SIDES + tl.arange(0, SIDES)
    rows = sides[None, :] * OUTPUTS + tl.minimum(outputs, OUTPUTS - 1)[:, None]
    lines = (pair // PRODUCT.FAN if PRODUCT.FAN else pair) + tl.zeros([1], tl.int32)
    total = add_bias(row_products(operands, rows, lines, PRODUCT, BLOCK_K, False), operands, rows)
    if PRODUCT.GATED:
        gate, up = tl.split(total)
        result = activate(gate, up, PRODUCT)
    else:
        result = total.reshape(BLOCK_N)
        if operands.gates is not None:
            result = activate(
                tl.load(operands.gates + pair * OUTPUTS + outputs, outputs < OUTPUTS, 0.0), result, PRODUCT
            )
    tl.store(out + pair * OUTPUTS + outputs, result, outputs < OUTPUTS)


def multiply_and_sum(operands: Operands, product: Product, choice: Choice, addend: Tensor | None, tile: Tile) -> Tensor:
    """The down projection. It must come after `multiply_pairs`, since it reads the choice without waiting."""
    tokens, each = choice.experts.shape
    out = operands.inputs.new_empty(tokens, product.OUTPUTS)
    _multiply_and_sum[(tokens, triton.cdiv(product.OUTPUTS, tile.rows))](
        out,
        operands,
        choice,
        addend,
        product,
        each,
        triton.next_power_of_2(each),
        tile.rows,
        tile.columns,
        num_warps=tile.warps,
        **card.early_launch(),
    )
    return out


@triton.jit
def _multiply_and_sum(
    out: tl.tensor,
    operands: Operands,
    choice: Choice,
    addend: tl.tensor,  # Or None.
    PRODUCT: tl.constexpr,
    CHOSEN: tl.constexpr,
    SIDES: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    OUTPUTS: tl.constexpr = PRODUCT.OUTPUTS
    token, outputs = tl.program_id(0), tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    sides = tl.arange(0, SIDES)[None, :]
    pairs = token * CHOSEN + tl.minimum(sides, CHOSEN - 1)  # Spare sides repeat the last, from the cache.
    experts = tl.load(choice.experts + pairs, cache_modifier=".cg")
    weights = tl.load(choice.weights + pairs, sides < CHOSEN, 0.0, cache_modifier=".cg")
    rows = experts.to(tl.int64) * OUTPUTS + tl.minimum(outputs, OUTPUTS - 1)[:, None]
    total = tl.sum(add_bias(row_products(operands, rows, pairs, PRODUCT, BLOCK_K, EARLY), operands, rows) * weights, 1)
    if addend is not None:
        total += tl.load(addend + token * OUTPUTS + outputs, outputs < OUTPUTS).to(tl.float32)
    tl.store(out + token * OUTPUTS + outputs, total, outputs < OUTPUTS)
