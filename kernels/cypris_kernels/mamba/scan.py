"""The selective scan, with its gate. Its state is [channels, modes]. For each token:

step = softplus(steps + step_bias)
state = exp(-step * exp(log_rates)) * state + step * x * into
result = (sum(state * out_of) + skip * x) * silu(gate)
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import silu, softplus

from cypris_kernels.card import await_inputs
from cypris_kernels.cpu.by_token import by_token
from cypris_kernels.mamba.state import UNSPECIALIZED, PagedState, Runs, Tile, launches, read_run, state_offsets

# For 16 modes. With more, a tile has fewer channels.
SINGLE, LONGER = Tile(1, 64, 4, 64), Tile(8, 8, 1, 4)
MOST_MODES = 128
ELEMENTS_AT_ONCE = 2**18  # Of the reference's states, which then stay in a CPU's cache.
LOG2_E = tl.constexpr(math.log2(math.e))


class ScanWeights(NamedTuple):
    """A, D and the bias of delta in Mamba's paper."""

    log_rates: Tensor  # [channels, modes]
    skip: Tensor  # [channels]
    step_bias: Tensor


class ScanInputs(NamedTuple):
    x: Tensor  # [tokens, channels]
    gate: Tensor  # It may be some columns of a matrix.
    steps: Tensor
    into: Tensor  # [tokens, modes]: B and C in the paper.
    out_of: Tensor


def selective_scan(
    inputs: ScanInputs, weights: ScanWeights, positions: Tensor, state: PagedState, runs: Runs
) -> Tensor:
    scan = selective_scan_triton if inputs.x.is_cuda else selective_scan_reference
    return scan(inputs, weights, positions, state, runs)


def selective_scan_reference(
    inputs: ScanInputs, weights: ScanWeights, positions: Tensor, state: PagedState, runs: Runs
) -> Tensor:
    x, gate, steps, into, out_of = (part.float() for part in inputs)
    steps, rates = by_token(softplus, steps + weights.step_bias), -weights.log_rates.float().exp()
    out, pushes, at_once = x * weights.skip, steps * x, max(1, ELEMENTS_AT_ONCE // rates.numel())
    for all_tokens, all_rows in runs.rectangles():
        for tokens, rows in zip(all_tokens.split(at_once, dim=1), all_rows.split(at_once), strict=True):
            current = state.read(rows, positions[tokens[0]], *rates.shape)
            for piece in tokens.split(at_once):
                decays, states = (steps[piece, :, None] * rates).exp_(), pushes[piece, :, None] * into[piece, None]
                for decay, following in zip(decays, states, strict=True):
                    current = following.addcmul_(decay, current)
                out[piece] += (states * out_of[piece, None]).sum(-1)  # A product would sum by its shape.
            state.write(rows, current)
    return (out * by_token(silu, gate)).to(inputs.x.dtype)


def selective_scan_triton(
    inputs: ScanInputs, weights: ScanWeights, positions: Tensor, state: PagedState, runs: Runs
) -> Tensor:
    out, (channels, modes) = torch.empty_like(inputs.x), weights.log_rates.shape
    block = triton.next_power_of_2(modes)
    single, longer = (tile._replace(channels=tile.channels * 16 // max(16, block)) for tile in (SINGLE, LONGER))
    sizes = {"GATE_STRIDE": inputs.gate.stride(0), "MODES": modes, "BLOCK_M": block}
    for grid, arguments in launches(runs, state, channels, single, longer):
        _scan[grid](out, *inputs, *weights, positions, **sizes, **arguments)
    return out


@triton.jit(do_not_specialize=UNSPECIALIZED)
def _scan(
    out: tl.tensor,
    x: tl.tensor,
    gate: tl.tensor,
    steps: tl.tensor,
    into: tl.tensor,
    out_of: tl.tensor,
    log_rates: tl.tensor,
    skip: tl.tensor,
    step_bias: tl.tensor,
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
    GATE_STRIDE: tl.constexpr,
    MODES: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_M: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A tile's tokens are loaded together, so that it waits for memory once, and are then taken in turn."""
    channel, mode = tl.program_id(0) * BLOCK_C + tl.arange(0, BLOCK_C), tl.arange(0, BLOCK_M)
    is_channel, is_mode = channel < CHANNELS, mode < MODES
    word, inside = channel[:, None] * MODES + mode[None, :], is_channel[:, None] & is_mode[None, :]
    rates = -LOG2_E * tl.exp(tl.load(log_rates + word, inside, 0.0).to(tl.float32))
    own_skip = tl.load(skip + channel, is_channel, 0.0).to(tl.float32)
    own_bias = tl.load(step_bias + channel, is_channel, 0.0).to(tl.float32)
    index = tl.program_id(1)
    first, row, count = read_run(runs, index, most_runs)
    await_inputs(EARLY)

    while count > 0:
        places = pool + state_offsets(start + word, inside, page_table + row * table_stride, pages, PLANES, WORDS)
        state = tl.load(places, inside & (tl.load(positions + first) > 0), 0.0)
        for done in range(0, count if BLOCK_T > 1 else 1, BLOCK_T):
            tile: tl.tuple = ()
            for offset in tl.static_range(BLOCK_T):
                token, is_token = first + done + offset, done + offset < count
                loaded = (
                    tl.load(x + token * CHANNELS + channel, is_token & is_channel, 0.0),
                    tl.load(gate + token * GATE_STRIDE + channel, is_token & is_channel, 0.0),
                    # Past the run's end the step is 0, which leaves the state as it is.
                    tl.load(steps + token * CHANNELS + channel, is_token & is_channel, float("-inf")),
                    tl.load(into + token * MODES + mode, is_token & is_mode, 0.0),
                    tl.load(out_of + token * MODES + mode, is_token & is_mode, 0.0),
                )
                tile += (loaded,)
            for offset in tl.static_range(BLOCK_T):
                state, result = _advance(state, tile[offset], rates, own_skip, own_bias)
                tl.store(
                    out + (first + done + offset) * CHANNELS + channel, result, (done + offset < count) & is_channel
                )
        tl.debug_barrier()  # In a small tile, several threads read each word.
        tl.store(places, state, inside)
        index += tl.num_programs(1)
        first, row, count = read_run(runs, index, most_runs)


@triton.jit
def _advance(state: tl.tensor, token: tl.tuple, rates: tl.tensor, skip: tl.tensor, step_bias: tl.tensor) -> tl.tuple:
    x, gate, step = token[0].to(tl.float32), token[1].to(tl.float32), token[2].to(tl.float32) + step_bias
    step = tl.maximum(step, 0.0) + tl.log2(1.0 + tl.exp(-tl.abs(step))) * (1 / LOG2_E)
    state = tl.exp2(step[:, None] * rates) * state + (step * x)[:, None] * token[3].to(tl.float32)[None, :]
    total = tl.sum(state * token[4].to(tl.float32)[None, :], 1) + skip * x
    return state, total * gate * tl.sigmoid(gate)
