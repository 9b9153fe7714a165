"""Packed experts' products for many tokens, on Hopper. The inputs have a line for each pair.

An expert's rows are short, so a program stays, and takes one block of one tile after another. Its ring then fills
for the next while the last is finished.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from cypris_kernels import card
from cypris_kernels.experts.products import Operands, Product, activate, add_bias
from cypris_kernels.experts.sorting import Groups, read_tile
from cypris_kernels.experts.tiles import programs_sharing
from cypris_kernels.packed.parts import Parts
from cypris_kernels.packed.ptx import along, await_inputs
from cypris_kernels.packed.ring import (
    PRODUCER_REGISTERS,
    Ring,
    Sources,
    accumulate,
    advance,
    affine_indices,
    describe,
    describe_plane,
    fetch_inputs,
    fetch_weights,
    first_cursor,
    make_ring,
    store_tile,
)
from cypris_kernels.packed.tiles import Shape


def multiply_groups_on_hopper(out: Tensor, operands: Operands, product: Product, groups: Groups, shape: Shape) -> None:
    parts, form = operands.matrix, product.FORM
    assert isinstance(parts, Parts) and form and not product.FAN
    half_rows = product.OUTPUTS if product.GATED else product.OUTPUTS // 2
    halves = len(parts.low) // half_rows  # Two for each expert.
    _hopper_groups[(programs_sharing(shape) * card.current().multiprocessors,)](
        describe(operands.inputs, [shape.tokens, shape.columns]),
        describe_plane(parts.low, form.LOW_BITS, halves, half_rows, shape),
        describe_plane(parts.high, form.HIGH_BITS, halves, half_rows, shape),
        out,
        operands,
        groups,
        product,
        half_rows,
        shape.stages,
        num_warps=shape.warps,
        maxnreg=shape.registers,
        launch_pdl=True,
    )


@gluon.jit
def _hopper_groups(
    x: tma.tensor_descriptor,
    low: tma.tensor_descriptor,
    high: tma.tensor_descriptor,  # Or None.
    out: gl.tensor,
    operands: Operands,
    groups: Groups,
    PRODUCT: gl.constexpr,
    HALF_ROWS: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    BLOCKS: gl.constexpr = (HALF_ROWS - 1) // low.block_shape[1] + 1
    TURNS: gl.constexpr = (PRODUCT.COLUMNS - 1) // x.block_shape[1] + 1
    sources = Sources(x, low, high)
    ring = make_ring(sources, STAGES)
    await_inputs(True)
    items = gl.load(groups.used) * BLOCKS
    gl.warp_specialize(
        [
            (_consume, (ring, out, operands, groups, items, PRODUCT, HALF_ROWS, BLOCKS, TURNS)),
            (_produce, (ring, sources, groups, items, BLOCKS, TURNS)),
        ],
        [1],
        [PRODUCER_REGISTERS],
    )


@gluon.jit
def _produce(
    ring: Ring, sources: Sources, groups: Groups, items: gl.tensor, BLOCKS: gl.constexpr, TURNS: gl.constexpr
) -> None:
    cursor = first_cursor(PHASE=1)  # A new barrier counts as having ended the phase before its first.
    for item in range(gl.program_id(0), items, gl.num_programs(0)):
        expert, first_line, _ = read_tile(groups, item // BLOCKS)
        for turn in range(TURNS):
            mbarrier.wait(ring.empty.index(cursor.stage), cursor.phase)
            fetch_weights(ring, sources, cursor.stage, 2 * expert, item % BLOCKS, turn)
            fetch_inputs(ring, sources, cursor.stage, first_line, turn)  # Lines past the expert's are not stored.
            cursor = advance(cursor, ring)


@gluon.jit
def _consume(
    ring: Ring,
    out: gl.tensor,
    operands: Operands,
    groups: Groups,
    items: gl.tensor,
    PRODUCT: gl.constexpr,
    HALF_ROWS: gl.constexpr,
    BLOCKS: gl.constexpr,
    TURNS: gl.constexpr,
) -> None:
    FORM: gl.constexpr = PRODUCT.FORM
    ROWS: gl.constexpr = ring.low.shape[2]
    SPAN: gl.constexpr = min(FORM.SPAN, ring.x.shape[2])
    ROW_SPANS: gl.constexpr = (PRODUCT.COLUMNS - 1) // SPAN + 1
    RAGGED: gl.constexpr = PRODUCT.COLUMNS % ring.x.shape[2] != 0
    half, row, spans = affine_indices(ROWS, ring.x.shape[2] // SPAN)
    cursor = first_cursor()
    for item in range(gl.program_id(0), items, gl.num_programs(0)):
        expert, first_line, left = read_tile(groups, item // BLOCKS)
        first_row = item % BLOCKS * ROWS
        rows = (2 * expert + half) * HALF_ROWS + gl.minimum(first_row + row, HALF_ROWS - 1)
        total, cursor = accumulate(ring, cursor, TURNS, operands.matrix, rows, spans, ROW_SPANS, FORM, RAGGED)
        _finish(total, out, operands, expert, (first_line, first_row), (first_line + left, HALF_ROWS), PRODUCT)


@gluon.jit
def _finish(
    total: gl.tensor,
    out: gl.tensor,
    operands: Operands,
    expert: gl.tensor,
    firsts: gl.tuple,  # A line, and a row of each half.
    ends: gl.tuple,
    PRODUCT: gl.constexpr,
) -> None:
    ROWS: gl.constexpr = total.shape[0] // 2
    TOKENS: gl.constexpr = total.shape[1]
    result = total.reshape(ROWS // 8, 2, 8, TOKENS).permute(3, 0, 2, 1).reshape(TOKENS, ROWS, 2)
    rows = gl.minimum(firsts[1] + along(result, 1), ends[1] - 1) + ends[1] * along(result, 2)
    result = add_bias(result, operands, 2 * expert * ends[1] + rows)
    if operands.gates is not None:
        lines = gl.minimum(firsts[0] + along(result, 0), ends[0] - 1).to(gl.int64)
        result = activate(gl.load(operands.gates + lines * PRODUCT.OUTPUTS + rows), result, PRODUCT)
    first, second = result.split()
    if PRODUCT.GATED:
        first = activate(first, second, PRODUCT)
    else:
        store_tile(out + ends[1], PRODUCT.OUTPUTS, second, firsts, ends)
    store_tile(out, PRODUCT.OUTPUTS, first, firsts, ends)
