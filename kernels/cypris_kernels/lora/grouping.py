"""Sorts a pass's tokens into tiles that have one slot each. All layers then use the same tiles."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from cypris_kernels.lora.slots import GRAIN, MOST_PARTS, NO_TOKEN, Slots, Tiles

LOW, TALL = 16, 64  # Tokens of a tile.
MOST_IN_LOW_TILES = 256
COMPARED_AT_ONCE = 2**13  # Pairs of a token and a slot.


def group_tokens(slots: Slots, token_slots: Tensor) -> Tiles:
    tokens, groups = len(token_slots), len(slots.directory)
    height = LOW if tokens <= MOST_IN_LOW_TILES else TALL
    most = min(tokens, (tokens + groups * (height - 1)) // height)
    members, owners = token_slots.new_empty(most, height), token_slots.new_empty(most)
    lanes = triton.next_power_of_2(groups)
    block = min(1024, COMPARED_AT_ONCE // lanes)
    _group[(groups,)](members, owners, token_slots, tokens, most, height, NO_TOKEN, lanes, block, num_warps=8)
    # torch's kernel starts only once ours has ended. So later ones may read the tiles before `await_inputs`.
    arrivals = torch.zeros(most * MOST_PARTS * slots.most_rank // GRAIN, dtype=torch.int32, device=members.device)
    return Tiles(members, owners, arrivals)


@triton.jit(do_not_specialize=["tokens", "most", "height"])
def _group(
    members: tl.tensor,
    owners: tl.tensor,
    token_slots: tl.tensor,
    tokens: int,
    most: int,
    height: int,
    NO_TOKEN: tl.constexpr,
    SLOTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program for each slot. The last, of no adapter, also takes the tiles that stay empty."""
    slot, others, index = tl.program_id(0), tl.arange(0, SLOTS), tl.arange(0, BLOCK)
    counts = tl.zeros([SLOTS], tl.int32)
    for first in range(0, tokens, BLOCK):
        chosen = tl.load(token_slots + first + index, first + index < tokens, -1)
        counts += tl.sum((chosen[None, :] == others[:, None]).to(tl.int32), 1)
    start = tl.sum(tl.where(others < slot, (counts + height - 1) // height, 0))

    line = start * height
    for first in range(0, tokens, BLOCK):
        own = (tl.load(token_slots + first + index, first + index < tokens, -1) == slot).to(tl.int32)
        tl.store(members + line + tl.cumsum(own, 0) - 1, first + index, own > 0)
        line += tl.sum(own)
    end = most if slot == tl.num_programs(0) - 1 else tl.cdiv(line, height)
    for first in range(line, end * height, BLOCK):
        tl.store(members + first + index, NO_TOKEN, first + index < end * height)
    for first in range(start, end, BLOCK):
        tl.store(owners + first + index, slot, first + index < end)
