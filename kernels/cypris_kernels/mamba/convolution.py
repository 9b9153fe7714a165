"""The causal convolution of each channel, with SiLU. Its state is the last inputs, as [taps - 1, channels]."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import silu

from cypris_kernels.card import await_inputs
from cypris_kernels.cpu.by_token import by_token
from cypris_kernels.mamba.state import UNSPECIALIZED, PagedState, Runs, Tile, launches, read_run, state_offsets

SINGLE, LONGER = Tile(1, 128, 4, 64), Tile(32, 64, 4, 8)
MOST_TAPS = 16  # Only a run's first tile reaches back to the state.


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, positions: Tensor, state: PagedState, runs: Runs
) -> Tensor:
    """x and the result are [tokens, channels], and x may be some columns of a matrix. weight is [channels, taps]."""
    return (convolve_triton if x.is_cuda else convolve_reference)(x, weight, bias, positions, state, runs)


def convolve_reference(
    x: Tensor, weight: Tensor, bias: Tensor | None, positions: Tensor, state: PagedState, runs: Runs
) -> Tensor:
    out, (channels, taps) = x.new_empty(x.shape), weight.shape
    for tokens, rows in runs.rectangles():
        carried = state.read(rows, positions[tokens[0]], taps - 1, channels).transpose(0, 1)
        inputs = torch.cat([carried, x[tokens].float()])
        state.write(rows, inputs[len(tokens) :].transpose(0, 1))
        total = inputs.new_zeros(()) if bias is None else bias.float()
        for tap, factors in enumerate(weight.T.contiguous().float()):
            total = torch.addcmul(total, inputs[tap : tap + len(tokens)], factors)
        out[tokens] = by_token(silu, total.flatten(0, 1)).view_as(total).to(x.dtype)
    return out


def convolve_triton(
    x: Tensor, weight: Tensor, bias: Tensor | None, positions: Tensor, state: PagedState, runs: Runs
) -> Tensor:
    out, (channels, taps) = x.new_empty(x.shape), weight.shape
    sizes = {"STRIDE": x.stride(0), "TAPS": taps, "BLOCK_CARRIED": triton.next_power_of_2(taps - 1)}
    for grid, arguments in launches(runs, state, channels, SINGLE, LONGER):
        _convolve[grid](out, x, weight, bias, positions, **sizes, **arguments)
    return out


@triton.jit(do_not_specialize=UNSPECIALIZED)
def _convolve(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,  # Or None.
    positions: tl.tensor,
    runs: tl.tensor,
    most_runs: int,
    pool: tl.tensor,
    pages: int,
    page_table: tl.tensor,
    table_stride: int,
    start: int,
    PLANES: tl.constexpr,
    WORDS: tl.constexpr,
    CHANNELS: tl.constexpr,
    STRIDE: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_CARRIED: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    CARRIED: tl.constexpr = TAPS - 1
    channel = (tl.program_id(0) * BLOCK_C + tl.arange(0, BLOCK_C))[None, :]
    steps, lines, inside = tl.arange(0, BLOCK_T)[:, None], tl.arange(0, BLOCK_CARRIED)[:, None], channel < CHANNELS
    shift = tl.zeros([BLOCK_T, BLOCK_C], tl.float32)
    if bias is not None:
        shift += tl.load(bias + channel, inside, 0.0).to(tl.float32)
    factors, index = weight + channel * TAPS, tl.program_id(1)
    first, row, count = read_run(runs, index, most_runs)
    await_inputs(EARLY)

    while count > 0:
        source, target = x + first * STRIDE + channel, out + first * CHANNELS + channel
        state = pool, start + channel, page_table + row * table_stride, pages, tl.load(positions + first) > 0
        total, present = shift, inside & (steps < count)
        for tap in tl.static_range(TAPS):
            inputs = _inputs(source, steps + tap - CARRIED, present, state, CARRIED, CHANNELS, STRIDE, PLANES, WORDS)
            total += inputs * tl.load(factors + tap, inside, 0.0).to(tl.float32)
        kept = inside & (lines < CARRIED)
        last = _inputs(source, count - CARRIED + lines, kept, state, CARRIED, CHANNELS, STRIDE, PLANES, WORDS)
        tl.debug_barrier()  # A thread overwrites what others read.
        tl.store(pool + state_offsets(state[1] + lines * CHANNELS, kept, state[2], pages, PLANES, WORDS), last, kept)
        tl.store(target + steps * CHANNELS, total * tl.sigmoid(total), present)

        if BLOCK_T > 1:
            for done in range(BLOCK_T, count, BLOCK_T):
                at = (done + steps).to(tl.int64)
                total, present = shift, inside & (at < count)
                for tap in tl.static_range(TAPS):
                    inputs = tl.load(source + (at + tap - CARRIED) * STRIDE, present, 0.0).to(tl.float32)
                    total += inputs * tl.load(factors + tap, inside, 0.0).to(tl.float32)
                tl.store(target + at * CHANNELS, total * tl.sigmoid(total), present)
        index += tl.num_programs(1)
        first, row, count = read_run(runs, index, most_runs)


@triton.jit
def _inputs(
    source: tl.tensor,
    at: tl.tensor,  # From the run's first token. Those before it are carried.
    mask: tl.tensor,
    state: tl.tuple,
    CARRIED: tl.constexpr,
    CHANNELS: tl.constexpr,
    STRIDE: tl.constexpr,
    PLANES: tl.constexpr,
    WORDS: tl.constexpr,
) -> tl.tensor:
    pool, first_line, table, pages, has_begun = state
    is_carried = mask & (at < 0)
    offsets = state_offsets(first_line + (CARRIED + at) * CHANNELS, is_carried, table, pages, PLANES, WORDS)
    carried = tl.load(pool + offsets, is_carried & has_begun, 0.0)
    return carried + tl.load(source + at.to(tl.int64) * STRIDE, mask & (at >= 0), 0.0).to(tl.float32)
