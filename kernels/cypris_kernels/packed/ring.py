"""The loop of Hopper's packed products.

One warp keeps the copy engine filling a ring of stages. The others unpack each stage into registers, and multiply it
with the weights as the matrix instruction's wide operand. A tile has the same rows of both halves of a matrix, so
that a gate meets its up projection in one thread.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from cypris_kernels.packed.fragments import load_plane, piece, unpack
from cypris_kernels.packed.parts import Parts, load_affine
from cypris_kernels.packed.ptx import along, barrier, fetch, float4_factors, indices
from cypris_kernels.packed.tiles import Shape

PRODUCER_REGISTERS = gl.constexpr(24)
PIECE_COLUMNS = gl.constexpr(64)  # One piece is multiplied while the next is unpacked.

_ELEMENTS = {
    torch.int32: gl.int32,
    torch.int16: gl.int16,
    torch.int8: gl.int8,
    torch.float16: gl.float16,
    torch.bfloat16: gl.bfloat16,
    torch.float8_e4m3fn: gl.float8e4nv,
}


class Sources(NamedTuple):
    """What the stages are copied from. Past their edges they read as zeros."""

    x: tma.tensor_descriptor
    low: tma.tensor_descriptor
    high: tma.tensor_descriptor  # Or None.


class Ring(NamedTuple):
    """The stages in shared memory, and for each a barrier that says it is full, and one that says it is empty."""

    x: gl.shared_memory_descriptor
    low: gl.shared_memory_descriptor
    high: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor


class Cursor(NamedTuple):
    stage: gl.tensor
    phase: gl.tensor  # It flips with each lap of the ring.


def describe(tensor: Tensor, block: list[int]) -> TensorDescriptor:
    layout = gl.NVMMASharedLayout.get_default_for(block, _ELEMENTS[tensor.dtype])
    return TensorDescriptor.from_tensor(tensor, block, layout)


def describe_plane(plane: Tensor | None, bits: int, halves: int, rows: int, shape: Shape) -> TensorDescriptor | None:
    """As so many halves of so many rows each."""
    if plane is None:
        return None
    words = plane.view(torch.int16 if bits == 8 else torch.int32).view(halves, rows, -1)
    return describe(words, [2, shape.rows // 2, shape.columns * bits // (8 * words.element_size())])


@gluon.jit
def make_ring(sources: Sources, STAGES: gl.constexpr) -> Ring:
    low = _allocate(sources.low, STAGES)
    ring = Ring(
        _allocate(sources.x, STAGES),
        low,
        _allocate(sources.high, STAGES) if sources.high is not None else low,
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
    )
    for stage in gl.static_range(STAGES):
        mbarrier.init(ring.full.index(stage), 1)
        mbarrier.init(ring.empty.index(stage), 1)
    hopper.fence_async_shared()
    return ring


@gluon.jit
def _allocate(source: tma.tensor_descriptor, STAGES: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(source.dtype, [STAGES] + source.block_shape, source.layout)  # noqa: RUF005


@gluon.jit
def first_cursor(PHASE: gl.constexpr = 0) -> Cursor:
    return Cursor(gl.to_tensor(0), gl.to_tensor(PHASE))


@gluon.jit
def advance(cursor: Cursor, ring: Ring) -> Cursor:
    stage, phase = cursor.stage + 1, cursor.phase
    if stage == ring.x.shape[0]:
        stage, phase = 0, phase ^ 1
    return Cursor(stage, phase)


@gluon.jit
def fetch_weights(
    ring: Ring, sources: Sources, stage: gl.tensor, first_half: gl.tensor, block: gl.tensor, turn: gl.tensor
) -> None:
    """The stage is full once `fetch_inputs` has followed."""
    x, low, high = sources
    full = ring.full.index(stage)
    mbarrier.expect(
        full, x.block_type.nbytes + low.block_type.nbytes + (high.block_type.nbytes if high is not None else 0)
    )
    if len(low.block_shape) == 4:
        corner = [block * low.block_shape[0], 0, 0, turn * low.block_shape[3]]
    else:
        corner = [first_half, block * low.block_shape[1], turn * low.block_shape[2]]
    fetch(low, corner, full, ring.low.index(stage))
    if high is not None:
        fetch(high, [first_half, corner[1], turn * high.block_shape[2]], full, ring.high.index(stage))


@gluon.jit
def fetch_inputs(ring: Ring, sources: Sources, stage: gl.tensor, first_line: gl.tensor, turn: gl.tensor) -> None:
    fetch(sources.x, [first_line, turn * sources.x.block_shape[1]], ring.full.index(stage), ring.x.index(stage))


@gluon.jit
def affine_indices(ROWS: gl.constexpr, SPANS: gl.constexpr) -> gl.tuple:
    """Halves, rows of a half and spans of a stage, in the layout in which `accumulate` takes its rows and spans."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1, SPANS], [1, 8, 4], [1, gl.num_warps(), 1], [2, 1, 0])
    return indices(2, LAYOUT, 3, 0), indices(ROWS, LAYOUT, 3, 1), indices(SPANS, LAYOUT, 3, 2)


@gluon.jit
def accumulate(
    ring: Ring,
    cursor: Cursor,
    turns: gl.tensor,
    parts: Parts,
    rows: gl.tensor,
    spans: gl.tensor,  # Of the first turn.
    row_spans: gl.tensor,
    FORM: gl.constexpr,
    RAGGED: gl.constexpr = False,  # A turn may pass the end of a row, where the sources have zeros.
) -> gl.tuple:
    """The sums, as [rows, tokens] with the halves alternating every 8 rows; and the cursor after the turns."""
    TOKENS: gl.constexpr = ring.x.shape[1]
    COLUMNS: gl.constexpr = ring.x.shape[2]
    ROWS: gl.constexpr = rows.shape[1]  # Of each half.
    BYTES: gl.constexpr = ring.x.dtype.primitive_bitwidth // 8
    PIECE: gl.constexpr = PIECE_COLUMNS if BYTES == 2 else COLUMNS
    PIECES: gl.constexpr = COLUMNS // PIECE
    SPANS: gl.constexpr = spans.shape[2]
    # Triton 3.6 has no wider instruction for int8.
    AT_ONCE: gl.constexpr = min(TOKENS, 128) if ring.x.dtype.is_int() else TOKENS
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, AT_ONCE, 32 // BYTES])
    affine = load_affine(parts, rows, spans, row_spans, FORM, COLUMNS // SPANS, RAGGED)

    total = gl.zeros([2 * ROWS, TOKENS], gl.int32 if ring.x.dtype.is_int() else gl.float32, MMA)
    total = hopper.warpgroup_mma_init(total)
    spent = 0  # Were it the cursor's stage, Triton would not see that the loop changes it.
    gl.assume(turns > 0)  # A path around the loop would make the assembler wait for every matrix instruction.
    for turn in range(turns):
        current, stage = affine, cursor.stage
        if FORM.GROUP or parts.steps is not None:
            upcoming = spans + gl.minimum(turn + 1, turns - 1) * SPANS
            affine = load_affine(parts, rows, upcoming, row_spans, FORM, COLUMNS // SPANS, RAGGED)
        mbarrier.wait(ring.full.index(stage), cursor.phase)
        if BYTES == 2:
            low = load_plane(ring.low.index(stage), FORM.LOW_BITS)
            high = load_plane(ring.high.index(stage), FORM.HIGH_BITS) if FORM.HIGH_BITS else 0
        for n in gl.static_range(PIECES):
            if BYTES == 2:
                own = (piece(current[0], n, PIECES), piece(current[1], n, PIECES), piece(current[2], n, PIECES))
                weights = unpack(piece(low, n, PIECES), piece(high, n, PIECES), own, FORM, ring.x.dtype)
                # A thread's two rows of the operand lie 8 apart.
                weights = weights.reshape(2, ROWS // 8, 8, PIECE).permute(1, 0, 2, 3).reshape(2 * ROWS, PIECE)
                weights = gl.convert_layout(weights, gl.DotOperandLayout(0, MMA, 2), True)
            else:
                weights = ring.low.index(stage).reshape([2 * ROWS, COLUMNS])
            inputs = ring.x.index(stage).slice(n * PIECE, PIECE, 1).permute((1, 0))
            total = hopper.warpgroup_mma(weights, inputs, total, is_async=True)
            total = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, deps=[total]))
            if n == 0:  # The last piece of the turn before is done.
                barrier()
                mbarrier.arrive(ring.empty.index(spent), pred=turn > 0)
        spent, cursor = stage, advance(cursor, ring)
    total = hopper.warpgroup_mma_wait(0, deps=[total])
    barrier()
    mbarrier.arrive(ring.empty.index(spent))
    if FORM.FLOAT4 != 0:
        total *= FORM.FLOAT4 * float4_factors(ring.x.dtype)[1]
    return total.to(gl.float32), cursor


@gluon.jit
def store_tile(out: gl.tensor, stride: gl.tensor, result: gl.tensor, firsts: gl.tuple, ends: gl.tuple) -> None:
    """result is [tokens, rows], and `firsts` and `ends` are lines and columns of `out`."""
    result = result.to(out.dtype.element_ty)
    if result.shape[0] >= 64:  # Worth a pass through shared memory, to store 16 bytes a thread.
        LANES: gl.constexpr = result.shape[1] // 8
        result = gl.convert_layout(result, gl.BlockedLayout([1, 8], [32 // LANES, LANES], [gl.num_warps(), 1], [1, 0]))
    line, column = firsts[0] + along(result, 0), firsts[1] + along(result, 1)
    gl.store(out + line.to(gl.int64) * stride + column, result, (line < ends[0]) & (column < ends[1]))
