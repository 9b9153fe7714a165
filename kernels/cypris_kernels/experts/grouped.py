"""The experts' products for many tokens, on any card. A program takes some outputs of one tile of sorted pairs."""

import triton
import triton.language as tl
from torch import Tensor

from cypris_kernels import card
from cypris_kernels.card import await_inputs
from cypris_kernels.experts.products import Operands, Product, activate, add_bias
from cypris_kernels.experts.sorting import BAND, Groups, read_tile
from cypris_kernels.experts.tiles import Tile
from cypris_kernels.packed.decode import decode


def multiply_groups(out: Tensor, operands: Operands, product: Product, groups: Groups, tile: Tile) -> None:
    _multiply_groups[(BAND, triton.cdiv(product.OUTPUTS, tile.rows), len(groups.tiles) // BAND)](
        out,
        operands,
        groups,
        product,
        tile.tokens,
        tile.tail,
        tile.rows,
        tile.columns,
        num_warps=tile.warps,
        num_stages=tile.stages,
        **card.early_launch(),
    )


@triton.jit
def _multiply_groups(
    out: tl.tensor,
    operands: Operands,
    groups: Groups,
    PRODUCT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    TAIL: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_inputs(EARLY)
    index = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)
    expert, first_line, left = read_tile(groups, index)
    if index < tl.load(groups.used):
        if TAIL > 0 and left <= TAIL:
            _multiply_tile(out, operands, groups, expert, first_line, left, PRODUCT, TAIL, BLOCK_N, BLOCK_K)
        else:
            _multiply_tile(out, operands, groups, expert, first_line, left, PRODUCT, BLOCK_M, BLOCK_N, BLOCK_K)


@triton.jit
def _multiply_tile(
    out: tl.tensor,
    operands: Operands,
    groups: Groups,
    expert: tl.tensor,
    first_line: tl.tensor,
    left: tl.tensor,
    PRODUCT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    OUTPUTS: tl.constexpr = PRODUCT.OUTPUTS
    places, outputs = tl.arange(0, BLOCK_M)[:, None], tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    lines = (first_line + places).to(tl.int64)
    sources = tl.load(groups.tokens + lines, places < left, 0).to(tl.int64) if PRODUCT.FAN else lines
    inputs = operands.inputs + sources * PRODUCT.COLUMNS
    rows = expert.to(tl.int64) * OUTPUTS * (1 + PRODUCT.GATED) + tl.minimum(outputs, OUTPUTS - 1)
    total = tl.zeros([BLOCK_N, BLOCK_M] if PRODUCT.FORM is None else [BLOCK_M, BLOCK_N], tl.float32)
    up = total
    matrix: tl.tensor = operands.matrix
    # Triton would fetch even a table's entries ahead, into more shared memory than there is.
    LOOKS_UP: tl.constexpr = PRODUCT.FORM is not None and PRODUCT.FORM.LOOKS_UP
    for first in tl.range(0, PRODUCT.COLUMNS, BLOCK_K, num_stages=1 if LOOKS_UP else None):
        columns = first + tl.arange(0, BLOCK_K)[None, :]
        x = tl.load(inputs + columns, (places < left) & (columns < PRODUCT.COLUMNS), 0.0)
        total = _add_product(total, matrix, rows, first, x, PRODUCT, BLOCK_K)
        if PRODUCT.GATED:
            up = _add_product(up, matrix, rows + OUTPUTS, first, x, PRODUCT, BLOCK_K)
    if PRODUCT.FORM is None:
        total, up = tl.trans(total), tl.trans(up)

    targets, wanted = lines * OUTPUTS + outputs[None, :], (places < left) & (outputs < OUTPUTS)[None, :]
    total = add_bias(total, operands, rows[None, :])
    if PRODUCT.GATED:
        total = activate(total, add_bias(up, operands, rows[None, :] + OUTPUTS), PRODUCT)
    elif operands.gates is not None:
        total = activate(tl.load(operands.gates + targets, wanted, 0.0), total, PRODUCT)
    tl.store(out + targets, total, wanted)


@triton.jit
def _add_product(
    total: tl.tensor,
    matrix: tl.tensor,
    rows: tl.tensor,
    first: tl.tensor,
    x: tl.tensor,
    PRODUCT: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Plain weights are the first operand, with which Hopper's matrix instruction takes as few as 16 pairs.

    Packed ones must not be: it would read them from registers, which Triton overwrites before the instruction is done.
    """
    COLUMNS: tl.constexpr = PRODUCT.COLUMNS
    FORM: tl.constexpr = PRODUCT.FORM
    if FORM is None:
        columns = first + tl.arange(0, BLOCK_K)[None, :]
        weights = tl.load(matrix + rows[:, None] * COLUMNS + columns, columns < COLUMNS, 0.0)
        total = tl.dot(weights, tl.trans(x), total, input_precision="ieee")
    else:
        weights = decode(matrix, rows, first, COLUMNS, FORM, BLOCK_K)
        total = tl.dot(x, tl.trans(weights.to(x.dtype)), total, input_precision="ieee")
    return total
