"""An adapter's second product, from its rank up to a layer's outputs. It is added to the base model's result."""

import triton
import triton.language as tl
from torch import Tensor

from cypris_kernels import card
from cypris_kernels.card import await_inputs
from cypris_kernels.lora.grouping import LOW, TALL
from cypris_kernels.lora.slots import MOST_PARTS, Site, Slots, Tiles

OUTPUTS = {LOW: 128, TALL: 64}  # Of a program.


def go_up(out: Tensor, low: Tensor, site: Site, slots: Slots, tiles: Tiles, gated: bool) -> Tensor:
    """In place, unless it is gated."""
    widths, block = site.outputs[:1] if gated else site.outputs, OUTPUTS[tiles.height]
    result = out.new_empty(len(out), widths[0]) if gated else out
    _up[(len(tiles.slots) * sum(triton.cdiv(width, block) for width in widths),)](
        result,
        out,
        low,
        tiles,
        slots.weights,
        slots.directory,
        site.entry,
        *widths,
        *[0] * (MOST_PARTS - len(widths)),
        LANES=low.shape[1],
        GATED=gated,
        BLOCK_M=tiles.height,
        BLOCK_N=block,
        MOST_RANK=slots.most_rank,
        num_stages=1,
        **slots.strides,
        **card.early_launch(),
    )
    return result


@triton.jit(do_not_specialize=["entry"])
def _up(
    result: tl.tensor,
    out: tl.tensor,
    low: tl.tensor,
    tiles: Tiles,
    weights: tl.tensor,
    directory: tl.tensor,
    entry: int,
    FIRST: tl.constexpr,  # The parts' widths. Gated, there are two of the first.
    SECOND: tl.constexpr,
    THIRD: tl.constexpr,
    LANES: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    MOST_RANK: tl.constexpr,
    SLOT_GRAINS: tl.constexpr,
    ENTRIES: tl.constexpr,
    GRAIN: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    ONE: tl.constexpr = (FIRST + BLOCK_N - 1) // BLOCK_N  # Blocks, up to the end of each part.
    TWO: tl.constexpr = ONE + (SECOND + BLOCK_N - 1) // BLOCK_N
    BLOCKS: tl.constexpr = TWO + (THIRD + BLOCK_N - 1) // BLOCK_N
    WIDTH: tl.constexpr = FIRST + SECOND + THIRD
    tile, block = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS
    past_one, past_two = (block >= ONE).to(tl.int32), (block >= TWO).to(tl.int32)
    part, width = past_one + past_two, FIRST + past_one * (SECOND - FIRST) + past_two * (THIRD - SECOND)
    columns = (block - past_one * ONE - past_two * (TWO - ONE)) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    lines, ranks = tile * BLOCK_M + tl.arange(0, BLOCK_M), tl.arange(0, GRAIN)

    # The first ranks' weights are on their way while the kernels before still run.
    slot, tokens = tl.load(tiles.slots + tile).to(tl.int64), tl.load(tiles.tokens + lines).to(tl.int64)[:, None]
    listed, inside, present = directory + 3 * (slot * ENTRIES + entry + part), columns < width, tokens >= 0
    own = weights + slot * SLOT_GRAINS * GRAIN + ranks[:, None] * width + columns
    rank, up = tl.load(listed), own + tl.load(listed + 2).to(tl.int64) * GRAIN
    rows = tl.load(up, inside & (rank > 0), 0.0)
    if GATED:
        second_rank, second_up = tl.load(listed + 3), own + tl.load(listed + 5).to(tl.int64) * GRAIN
        second_rows = tl.load(second_up, inside & (second_rank > 0), 0.0)
    has_work = tl.load(tiles.tokens + tile * BLOCK_M) >= 0 if GATED else rank > 0
    await_inputs(EARLY)
    if has_work:
        lanes = low + lines.to(tl.int64)[:, None] * LANES + part * MOST_RANK + ranks[None, :]
        places = out + tokens * (2 * WIDTH if GATED else WIDTH) + past_one * FIRST + past_two * SECOND + columns
        base, first_low = tl.load(places, present & inside), tl.load(lanes, present & (rank > 0), 0.0)
        if GATED:
            second_base = tl.load(places + WIDTH, present & inside)
            second_low = tl.load(lanes + MOST_RANK, present & (second_rank > 0), 0.0)
        total = tl.dot(first_low, rows, input_precision="ieee")
        if MOST_RANK > GRAIN:
            total = _add_later_ranks(total, lanes, present, up, inside, rank, width, GRAIN)
        total += base.to(tl.float32)
        if GATED:
            second = tl.dot(second_low, second_rows, input_precision="ieee")
            if MOST_RANK > GRAIN:
                second = _add_later_ranks(
                    second, lanes + MOST_RANK, present, second_up, inside, second_rank, width, GRAIN
                )
            gated = total * tl.sigmoid(total) * (second + second_base.to(tl.float32))
            tl.store(result + tokens * WIDTH + columns, gated, present & inside)
        else:
            tl.store(places, total, present & inside)


@triton.jit
def _add_later_ranks(
    total: tl.tensor,
    lanes: tl.tensor,
    present: tl.tensor,
    up: tl.tensor,
    inside: tl.tensor,
    rank: tl.tensor,
    width: tl.tensor,
    GRAIN: tl.constexpr,
) -> tl.tensor:
    for first in range(GRAIN, rank, GRAIN):
        rows = tl.load(up + first * width, inside, 0.0)
        total = tl.dot(tl.load(lanes + first, present, 0.0), rows, total, input_precision="ieee")
    return total
