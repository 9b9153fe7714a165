"""An adapter's first product, from a layer's inputs down to its rank."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from cypris_kernels import card, invariance
from cypris_kernels.lora.grouping import LOW, TALL
from cypris_kernels.lora.slots import Site, Slots, Tiles


class DownTile(NamedTuple):
    lanes: int  # At most.
    span: int  # The inputs of one split.
    inputs: int  # At once, if they have 16 bits.
    warps: int
    stages: int


TILES = {LOW: DownTile(16, 512, 512, 4, 1), TALL: DownTile(64, 1024, 128, 4, 3)}
LEAST_SPAN = min(tile.span for tile in TILES.values())


class Low(NamedTuple):
    """It has a line for each place in the tiles, and `most_rank` lanes for each part."""

    sums: Tensor  # [lines, lanes]
    partials: Tensor  # [splits, lines, lanes] float32


def new_low(x: Tensor, site: Site, slots: Slots, tiles: Tiles) -> Low:
    shape = tiles.tokens.numel(), len(site.outputs) * slots.most_rank
    splits = triton.cdiv(site.inputs, _tile_of(tiles).span)
    return Low(x.new_empty(shape), x.new_empty(splits, *shape, dtype=torch.float32))


def go_down(low: Low, x: Tensor, site: Site, slots: Slots, tiles: Tiles) -> None:
    (splits, _, lanes), tile = low.partials.shape, _tile_of(tiles)
    block = min(tile.lanes, triton.next_power_of_2(lanes))
    _down[(len(tiles.slots) * triton.cdiv(lanes, block), splits)](
        low,
        x,
        tiles,
        slots.weights,
        slots.directory,
        site.entry,
        INPUTS=site.inputs,
        LANES=lanes,
        SPLITS=splits,
        SPAN=tile.span,
        BLOCK_M=tiles.height,
        BLOCK_N=block,
        BLOCK_K=2 * tile.inputs // x.element_size(),
        MOST_RANK=slots.most_rank,
        num_warps=tile.warps,
        num_stages=tile.stages if card.current().nvidia else min(2, tile.stages),
        **slots.strides,
    )


def _tile_of(tiles: Tiles) -> DownTile:
    tile = TILES[tiles.height]
    return tile._replace(span=LEAST_SPAN) if invariance.required() else tile


@triton.jit(do_not_specialize=["entry"])
def _down(
    low: Low,
    x: tl.tensor,
    tiles: Tiles,
    weights: tl.tensor,
    directory: tl.tensor,
    entry: int,
    INPUTS: tl.constexpr,
    LANES: tl.constexpr,
    SPLITS: tl.constexpr,
    SPAN: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    MOST_RANK: tl.constexpr,
    SLOT_GRAINS: tl.constexpr,
    ENTRIES: tl.constexpr,
    GRAIN: tl.constexpr,
) -> None:
    """The split that finishes last adds them all up, in a fixed order."""
    BLOCKS: tl.constexpr = (LANES + BLOCK_N - 1) // BLOCK_N
    block, split = tl.program_id(0), tl.program_id(1)
    lines, lanes = block // BLOCKS * BLOCK_M + tl.arange(0, BLOCK_M), block % BLOCKS * BLOCK_N + tl.arange(0, BLOCK_N)
    slot, tokens = tl.load(tiles.slots + block // BLOCKS).to(tl.int64), tl.load(tiles.tokens + lines)[:, None]
    listed = directory + 3 * (slot * ENTRIES + entry + lanes // MOST_RANK)
    used, present = lanes % MOST_RANK < tl.load(listed, lanes < LANES, 0), tokens >= 0
    starts = (slot * SLOT_GRAINS + tl.load(listed + 1, lanes < LANES, 0)) * GRAIN + lanes % MOST_RANK * INPUTS
    if tl.max(used.to(tl.int32)) == 0:
        return

    total = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for first in range(0, SPAN, BLOCK_K):
        columns = split * SPAN + first + tl.arange(0, BLOCK_K)[None, :]
        rows = tl.load(weights + starts[:, None] + columns, used[:, None] & (columns < INPUTS), 0.0)
        part = tl.load(x + tokens.to(tl.int64) * INPUTS + columns, present & (columns < INPUTS), 0.0)
        total = tl.dot(part, tl.trans(rows), total, input_precision="ieee")

    places, kept = lines.to(tl.int64)[:, None] * LANES + lanes[None, :], present & (lanes[None, :] < LANES)
    if SPLITS == 1:
        tl.store(low.sums + places, total, kept)
    else:
        stride = (tl.num_programs(0) // BLOCKS).to(tl.int64) * (BLOCK_M * LANES)
        tl.store(low.partials + split * stride + places, total, kept)
        tl.debug_barrier()
        if tl.atomic_add(tiles.arrivals + block, 1, sem="acq_rel") == SPLITS - 1:
            tl.store(tiles.arrivals + block, 0)
            merged = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
            for other in tl.static_range(SPLITS):
                merged += tl.load(low.partials + other * stride + places, kept, 0.0, cache_modifier=".cg")
            tl.store(low.sums + places, merged, kept)
