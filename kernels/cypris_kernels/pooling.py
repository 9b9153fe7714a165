"""Reduces runs of tokens' states to one line each. A prompt that takes several steps has a run in each."""

import torch
import triton
import triton.language as tl
from torch import Tensor

# A run: its line of the totals, its first token, its tokens, and whether it continues what that line holds. Then the
# bits of two float32: its first token's weight, and how much more each next one weighs.
RUN_FIELDS = 6
TOKENS, COLUMNS = 64, 64


def pool_runs(totals: Tensor, states: Tensor, runs: Tensor, largest: bool) -> None:
    """Weighted sums, or else each lane's `largest` value. A run without tokens changes nothing.

    totals is [rows, width] float32, states [tokens, width], and runs [runs, RUN_FIELDS] int32. All are contiguous.
    """
    (pool_runs_triton if states.is_cuda else pool_runs_reference)(totals, states, runs, largest)


def pool_runs_reference(totals: Tensor, states: Tensor, runs: Tensor, largest: bool) -> None:
    weights, steps = runs[:, 4:].view(torch.float32).tolist(), torch.arange(len(states), device=states.device)
    for (row, first, count, continues), (weight, slope) in zip(runs[:, :4].tolist(), weights, strict=True):
        if not count:
            continue
        own = states[first : first + count].float()
        line = own.amax(0) if largest else (weight + slope * steps[:count]) @ own
        totals[row] = (torch.maximum if largest else torch.add)(totals[row], line) if continues else line


def pool_runs_triton(totals: Tensor, states: Tensor, runs: Tensor, largest: bool) -> None:
    width = states.shape[1]
    _pool[(len(runs), triton.cdiv(width, COLUMNS))](totals, states, runs, width, largest, RUN_FIELDS, TOKENS, COLUMNS)


@triton.jit
def _pool(
    totals: tl.tensor,
    states: tl.tensor,
    runs: tl.tensor,
    WIDTH: tl.constexpr,
    LARGEST: tl.constexpr,
    FIELDS: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    NOTHING: tl.constexpr = float("-inf") if LARGEST else 0.0
    run = runs + tl.program_id(0) * FIELDS
    row, first, count, continues = tl.load(run), tl.load(run + 1), tl.load(run + 2), tl.load(run + 3)
    weight, slope = tl.load(run + 4).to(tl.float32, bitcast=True), tl.load(run + 5).to(tl.float32, bitcast=True)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    line, inside = totals + row.to(tl.int64) * WIDTH + columns, (columns < WIDTH) & (count > 0)
    total, done = tl.load(line, inside & (continues != 0), NOTHING), 0
    while done < count:
        tokens = done + tl.arange(0, TOKENS)[:, None]
        places = (first + tokens).to(tl.int64) * WIDTH + columns[None, :]
        own = tl.load(states + places, (tokens < count) & inside[None, :], NOTHING).to(tl.float32)
        if LARGEST:  # A card's maximum passes over a NaN, which the sum brings back.
            total = tl.maximum(total, tl.max(own, 0), propagate_nan=tl.PropagateNan.ALL)
            total += tl.sum(tl.where(own != own, own, 0.0), 0)
        else:
            total += tl.sum(own * (weight + slope * tokens), 0)
        done += TOKENS
    tl.debug_barrier()  # Several warps read each total, and one writes it.
    tl.store(line, total, inside)
