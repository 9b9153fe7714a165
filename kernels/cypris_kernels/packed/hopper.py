"""Several tokens times a packed matrix, on Hopper. `ring` has the loop.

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
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from cypris_kernels.linear.epilogue import arrivals_on
from cypris_kernels.packed.layout import Packed
from cypris_kernels.packed.parts import Parts, form_of, parts_of
from cypris_kernels.packed.ptx import along, await_inputs, barrier
from cypris_kernels.packed.ring import (
    PRODUCER_REGISTERS,
    Ring,
    Sources,
    accumulate,
    affine_indices,
    describe,
    describe_plane,
    fetch_inputs,
    fetch_weights,
    first_cursor,
    make_ring,
    store_tile,
)
from cypris_kernels.packed.tiles import HopperTile


class Sizes(NamedTuple):
    tokens: gl.tensor
    half_rows: gl.tensor
    gated: gl.tensor


def hopper_linear(
    out: Tensor, x: Tensor, x_scales: Tensor | None, weight: Packed, bias: Tensor | None, gated: bool, tile: HopperTile
) -> None:
    """With `x_scales`, x has the weights' own 8-bit type, and nothing is unpacked."""
    form, half_rows, (shape, fold, splits) = form_of(weight), len(weight) // 2, tile
    if x_scales is None:
        low = describe_plane(weight.low, form.LOW_BITS, 2, half_rows * fold, shape)
    else:  # The halves alternate every 8 rows, as unpacked ones do.
        octets = weight.low.view(x.dtype).view(2, half_rows * fold // 8, 8, -1).transpose(0, 1)
        low = describe(octets, [shape.rows // 16, 2, 8, shape.columns])
    grid = (triton.cdiv(len(x) * fold, shape.tokens), splits, triton.cdiv(len(weight) * fold, shape.rows))
    partials = out.new_empty(math.prod(grid) if splits > 1 else 1, shape.tokens * shape.rows, dtype=torch.float32)
    _hopper[grid](
        describe(x.view(len(x) * fold, -1), [shape.tokens, shape.columns]),
        low,
        describe_plane(weight.high, form.HIGH_BITS, 2, half_rows * fold, shape),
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
    sources = Sources(x, low, high)
    ring = make_ring(sources, STAGES)
    split, splits = gl.program_id(1), gl.num_programs(1)
    start = row_turns // FOLD * split // splits
    turns = row_turns // FOLD * (split + 1) // splits - start
    gl.warp_specialize(
        [
            (_consume, (ring, parts, results, tokens, row_octets, row_turns, gated, start, turns, FORM, FOLD)),
            (_produce, (ring, sources, start, turns)),
        ],
        [1],
        [PRODUCER_REGISTERS],
    )


@gluon.jit
def _produce(ring: Ring, sources: Sources, start: gl.tensor, turns: gl.tensor) -> None:
    STAGES: gl.constexpr = ring.x.shape[0]
    # The first weights are on their way while the kernel before still runs. The other warps need no wait of their
    # own: they write nothing, and read only weights, until x has arrived.
    for turn in range(gl.minimum(STAGES, turns)):
        fetch_weights(ring, sources, turn, 0, gl.program_id(2), start + turn)
    await_inputs(True)
    for turn in range(turns):
        stage = turn % STAGES
        if turn >= STAGES:
            mbarrier.wait(ring.empty.index(stage), turn // STAGES - 1 & 1)
            fetch_weights(ring, sources, stage, 0, gl.program_id(2), start + turn)
        fetch_inputs(ring, sources, stage, gl.program_id(0) * ring.x.shape[1], start + turn)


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
    ROWS: gl.constexpr = ring.low.shape[2] if len(ring.low.shape) == 4 else ring.low.shape[1] * 8  # Of each half.
    SPANS: gl.constexpr = max(1, ring.x.shape[2] // FORM.SPAN)
    sizes = Sizes(tokens, row_octets * 8, gated)
    half, row, span = affine_indices(ROWS, SPANS)
    folded = gl.program_id(2) * ROWS + row
    rows = gl.minimum(folded // FOLD, sizes.half_rows - 1) + sizes.half_rows * half
    spans = (folded % FOLD * (row_turns // FOLD) + start) * SPANS + span
    total, _ = accumulate(ring, first_cursor(), turns, parts, rows, spans, row_turns * SPANS, FORM)
    _finish(total, parts, results, sizes, FOLD)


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
        firsts = gl.program_id(0) * first.shape[0], gl.program_id(2) * first.shape[1]
        if sizes.gated != 0:
            first = gl.fdiv(first, 1 + gl.exp(-first)) * second
        else:
            store_tile(out + sizes.half_rows, stride, second, firsts, (sizes.tokens, sizes.half_rows))
        store_tile(out, stride, first, firsts, (sizes.tokens, sizes.half_rows))
