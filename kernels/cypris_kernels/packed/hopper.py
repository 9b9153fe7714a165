"""Several tokens times a packed matrix, on Hopper.

One warp keeps the copy engine filling a ring of stages. The others unpack each stage into registers, and multiply it
with the weights as the matrix instruction's wide operand. A tile has the same rows of both halves of the matrix, so
that a gate meets its up projection in one thread.

Few tokens leave a narrow matrix with too few tiles to fill the card. It can then be split, so that several programs
share a tile; or folded: each row, and each token, is read as several shorter ones, and the matching products are added.
"""

import math
from typing import NamedTuple

import torch
import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from cypris_kernels.linear.epilogue import arrivals_on
from cypris_kernels.packed.fragments import load_plane, piece, unpack
from cypris_kernels.packed.layout import Packed
from cypris_kernels.packed.parts import Parts, form_of, load_affine, parts_of
from cypris_kernels.packed.ptx import along, await_inputs, barrier, fetch, indices
from cypris_kernels.packed.tiles import HopperTile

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


class Ring(NamedTuple):
    """The stages in shared memory, and for each a barrier that says it is full, and one that says it is empty."""

    x: gl.shared_memory_descriptor
    low: gl.shared_memory_descriptor
    high: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor


class Sizes(NamedTuple):
    tokens: gl.tensor
    half_rows: gl.tensor
    gated: gl.tensor


def hopper_linear(
    out: Tensor, x: Tensor, x_scales: Tensor | None, weight: Packed, bias: Tensor | None, gated: bool, tile: HopperTile
) -> None:
    """With `x_scales`, x has the weights' own 8-bit type, and nothing is unpacked."""
    form, half_rows, (shape, fold, splits) = form_of(weight), len(weight) // 2, tile

    def plane(words: Tensor | None, bits: int) -> TensorDescriptor | None:
        if words is None:
            return None
        if x_scales is not None:  # The halves alternate every 8 rows, as unpacked ones do.
            octets = words.view(x.dtype).view(2, half_rows * fold // 8, 8, -1).transpose(0, 1)
            return _describe(octets, [shape.rows // 16, 2, 8, shape.columns])
        words = words.view(torch.int16 if bits == 8 else torch.int32).view(2, half_rows * fold, -1)
        return _describe(words, [2, shape.rows // 2, shape.columns * bits // (8 * words.element_size())])

    grid = (triton.cdiv(len(x) * fold, shape.tokens), splits, triton.cdiv(len(weight) * fold, shape.rows))
    partials = out.new_empty(math.prod(grid) if splits > 1 else 1, shape.tokens * shape.rows, dtype=torch.float32)
    _hopper[grid](
        _describe(x.view(len(x) * fold, -1), [shape.tokens, shape.columns]),
        plane(weight.low, form.LOW_BITS),
        plane(weight.high, form.HIGH_BITS),
        parts_of(weight),
        (out, out.stride(0), x_scales, bias, partials, arrivals_on(x.device)),
        len(x),
        half_rows // 8,
        weight.layout.columns // shape.columns,
        int(gated),
        form,
        fold,
        shape.stages,
        num_warps=shape.warps,
        maxnreg=shape.registers,
        launch_pdl=True,
    )


def _describe(tensor: Tensor, block: list[int]) -> TensorDescriptor:
    layout = gl.NVMMASharedLayout.get_default_for(block, _ELEMENTS[tensor.dtype])
    return TensorDescriptor.from_tensor(tensor, block, layout)


@gluon.jit(do_not_specialize=["tokens", "row_octets", "row_turns", "gated"])
def _hopper(
    x: tma.tensor_descriptor,
    low: tma.tensor_descriptor,
    high: tma.tensor_descriptor,  # Or None.
    parts: Parts,
    results: gl.tuple,  # What `_finish` takes.
    tokens: int,
    row_octets: int,  # These two sizes come divided, which tells the compiler what they are multiples of.
    row_turns: int,
    gated: int,
    FORM: gl.constexpr,
    FOLD: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    low_stages = _allocate(low, STAGES)
    ring = Ring(
        _allocate(x, STAGES),
        low_stages,
        _allocate(high, STAGES) if high is not None else low_stages,
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
    )
    for stage in gl.static_range(STAGES):
        mbarrier.init(ring.full.index(stage), 1)
        mbarrier.init(ring.empty.index(stage), 1)
    hopper.fence_async_shared()
    split, splits = gl.program_id(1), gl.num_programs(1)
    start = row_turns // FOLD * split // splits
    turns = row_turns // FOLD * (split + 1) // splits - start
    gl.warp_specialize(
        [
            (_consume, (ring, parts, results, tokens, row_octets, row_turns, gated, start, turns, FORM, FOLD)),
            (_produce, (ring, x, low, high, start, turns)),
        ],
        [1],
        [PRODUCER_REGISTERS],
    )


@gluon.jit
def _allocate(source: tma.tensor_descriptor, STAGES: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(source.dtype, [STAGES] + source.block_shape, source.layout)  # noqa: RUF005


@gluon.jit
def _produce(
    ring: Ring,
    x: tma.tensor_descriptor,
    low: tma.tensor_descriptor,
    high: tma.tensor_descriptor,
    start: gl.tensor,
    turns: gl.tensor,
) -> None:
    STAGES: gl.constexpr = ring.x.shape[0]
    # The first weights are on their way while the kernel before still runs. The other warps need no wait of their
    # own: they write nothing, and read only weights, until x has arrived.
    for turn in range(gl.minimum(STAGES, turns)):
        _fetch_weights(ring, x, low, high, turn, start + turn)
    await_inputs(True)
    for turn in range(turns):
        stage = turn % STAGES
        if turn >= STAGES:
            mbarrier.wait(ring.empty.index(stage), turn // STAGES - 1 & 1)
            _fetch_weights(ring, x, low, high, stage, start + turn)
        corner = [gl.program_id(0) * x.block_shape[0], (start + turn) * x.block_shape[1]]
        fetch(x, corner, ring.full.index(stage), ring.x.index(stage))


@gluon.jit
def _fetch_weights(
    ring: Ring,
    x: tma.tensor_descriptor,
    low: tma.tensor_descriptor,
    high: tma.tensor_descriptor,
    stage: gl.tensor,
    turn: gl.tensor,
) -> None:
    full, block = ring.full.index(stage), gl.program_id(2)
    mbarrier.expect(
        full, x.block_type.nbytes + low.block_type.nbytes + (high.block_type.nbytes if high is not None else 0)
    )
    if len(low.block_shape) == 4:
        corner = [block * low.block_shape[0], 0, 0, turn * low.block_shape[3]]
    else:
        corner = [0, block * low.block_shape[1], turn * low.block_shape[2]]
    fetch(low, corner, full, ring.low.index(stage))
    if high is not None:
        fetch(high, [0, corner[1], turn * high.block_shape[2]], full, ring.high.index(stage))


@gluon.jit
def _consume(
    ring: Ring,
    parts: Parts,
    results: gl.tuple,
    tokens: gl.tensor,
    row_octets: gl.tensor,
    row_turns: gl.tensor,
    gated: gl.tensor,
    start: gl.tensor,
    turns: gl.tensor,
    FORM: gl.constexpr,
    FOLD: gl.constexpr,
) -> None:
    STAGES: gl.constexpr = ring.x.shape[0]
    TOKENS: gl.constexpr = ring.x.shape[1]
    COLUMNS: gl.constexpr = ring.x.shape[2]
    ROWS: gl.constexpr = ring.low.shape[2] if len(ring.low.shape) == 4 else ring.low.shape[1] * 8  # Of each half.
    BYTES: gl.constexpr = ring.x.dtype.primitive_bitwidth // 8
    PIECE: gl.constexpr = PIECE_COLUMNS if BYTES == 2 else COLUMNS
    PIECES: gl.constexpr = COLUMNS // PIECE
    SPAN: gl.constexpr = min(FORM.SPAN, COLUMNS)
    SPANS: gl.constexpr = COLUMNS // SPAN
    AT_ONCE: gl.constexpr = (
        min(TOKENS, 128) if ring.x.dtype.is_int() else TOKENS
    )  # Triton 3.6 has no wider one for int8.
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, AT_ONCE, 32 // BYTES])
    AFFINE: gl.constexpr = gl.BlockedLayout([1, 1, SPANS], [1, 8, 4], [1, gl.num_warps(), 1], [2, 1, 0])
    sizes = Sizes(tokens, row_octets * 8, gated)
    folded = gl.program_id(2) * ROWS + indices(ROWS, AFFINE, 3, 1)
    rows = gl.minimum(folded // FOLD, sizes.half_rows - 1) + sizes.half_rows * indices(2, AFFINE, 3, 0)
    spans = (folded % FOLD * (row_turns // FOLD) + start) * SPANS + indices(SPANS, AFFINE, 3, 2)
    affine = load_affine(parts, rows, spans, row_turns * SPANS, FORM, SPAN)

    total = gl.zeros([2 * ROWS, TOKENS], gl.int32 if ring.x.dtype.is_int() else gl.float32, MMA)
    total = hopper.warpgroup_mma_init(total)
    stage, phase, spent = 0, 0, 0
    gl.assume(turns > 0)  # A path around the loop would make the assembler wait for every matrix instruction.
    for turn in range(turns):
        current = affine
        if FORM.GROUP or parts.steps is not None:
            affine = load_affine(
                parts, rows, spans + gl.minimum(turn + 1, turns - 1) * SPANS, row_turns * SPANS, FORM, SPAN
            )
        mbarrier.wait(ring.full.index(stage), phase)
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
        spent, stage = stage, stage + 1
        if stage == STAGES:
            stage, phase = 0, phase ^ 1
    _finish(hopper.warpgroup_mma_wait(0, deps=[total]).to(gl.float32), parts, results, sizes, FOLD)


@gluon.jit
def _finish(total: gl.tensor, parts: Parts, results: gl.tuple, sizes: Sizes, FOLD: gl.constexpr) -> None:
    out, stride, x_scales, bias, partials, arrivals = results
    ROWS: gl.constexpr = total.shape[0] // 2
    TOKENS: gl.constexpr = total.shape[1]
    # In this order, each thread has 16 adjacent bytes next to its neighbour's.
    total = total.reshape(ROWS // 8, 2, 8, TOKENS // 8, 4, 2).permute(3, 0, 2, 4, 5, 1).reshape(total.numel)
    last, splits = gl.to_tensor(True), gl.num_programs(1)
    if splits > 1:  # The split that finishes last adds them all up, in a fixed order.
        tile = gl.program_id(2) * gl.num_programs(0) + gl.program_id(0)
        slots = partials + tile * splits * total.numel + along(total, 0)
        gl.store(slots + gl.program_id(1) * total.numel, total)
        barrier()
        last = gl.atomic_add(arrivals + tile, 1, sem="acq_rel") == splits - 1
        if last:
            gl.store(arrivals + tile, 0)
            if splits == 2:
                total += gl.load(slots + (1 - gl.program_id(1)) * total.numel, cache_modifier=".cg")
            else:
                total = gl.load(slots, cache_modifier=".cg")
                for other in range(1, splits):
                    total += gl.load(slots + other * total.numel, cache_modifier=".cg")
    if last:
        result = total.reshape(TOKENS // 8, ROWS, 8, 2).permute(0, 2, 1, 3).reshape(TOKENS, ROWS, 2)
        if FOLD > 1:
            result = result.reshape(TOKENS // FOLD, FOLD, ROWS // FOLD, FOLD, 2)
            result = gl.sum(gl.sum(gl.where(along(result, 1) == along(result, 3), result, 0.0), 3), 1)
        token = gl.minimum(gl.program_id(0) * result.shape[0] + along(result, 0), sizes.tokens - 1)
        rows = gl.minimum(gl.program_id(2) * result.shape[1] + along(result, 1), sizes.half_rows - 1)
        rows += sizes.half_rows * along(result, 2)
        if x_scales is not None:
            result = result * gl.load(x_scales + token) * gl.load(parts.scales + rows).to(gl.float32)
        if bias is not None:
            result += gl.load(bias + rows).to(gl.float32)
        first, second = result.split()
        if sizes.gated != 0:
            first = gl.fdiv(first, 1 + gl.exp(-first)) * second
        else:
            _store(out + sizes.half_rows, stride, second, sizes)
        _store(out, stride, first, sizes)


@gluon.jit
def _store(out: gl.tensor, stride: gl.tensor, result: gl.tensor, sizes: Sizes) -> None:
    """result is [tokens, rows]."""
    result = result.to(out.dtype.element_ty)
    if result.shape[0] >= 64:  # Worth a pass through shared memory, to store 16 bytes a thread.
        LANES: gl.constexpr = result.shape[1] // 8
        result = gl.convert_layout(result, gl.BlockedLayout([1, 8], [32 // LANES, LANES], [gl.num_warps(), 1], [1, 0]))
    token = gl.program_id(0) * result.shape[0] + along(result, 0)
    column = gl.program_id(2) * result.shape[1] + along(result, 1)
    gl.store(out + token.to(gl.int64) * stride + column, result, (token < sizes.tokens) & (column < sizes.half_rows))
