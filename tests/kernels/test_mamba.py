"""The Mamba kernels and their references, step by step against whole sequences in float64."""

import pytest
import torch
from torch.nn.functional import conv1d, pad, silu, softplus

from cypris_kernels.mamba import convolution, scan
from cypris_kernels.mamba.scan import ScanInputs
from cypris_kernels.mamba.selection import split_and_norm_reference, split_and_norm_triton
from tests.support.mamba import runs_of, scan_inputs, scan_weights, stale_state

# Each row's tokens. Row 3 never runs. Some runs are shorter than the carried inputs, and one takes several tiles.
STEPS = [{2: 1, 0: 35}, {0: 1, 1: 2, 2: 3}, {2: 1, 1: 1, 0: 1}, {1: 2}]
ROWS, LENGTH, PADDING = 4, 37, 2


def assert_steps_match(run, sequences, expected, state, tolerance):
    """`sequences` are tensors of [rows, length, width], of which `run` gets a step's lines and their positions."""
    done = [0] * ROWS
    for counts in STEPS:
        rows = [row for row, count in counts.items() for _ in range(count)]
        positions = [done[row] + offset for row, count in counts.items() for offset in range(count)]
        lines = [pad(whole[rows, positions], (0, 0, 0, PADDING), value=torch.nan) for whole in sequences]
        out = run(lines, torch.tensor(positions + [0] * PADDING, dtype=torch.int32), runs_of(counts))
        torch.testing.assert_close(out[:-PADDING].double(), expected[rows, positions], atol=tolerance, rtol=tolerance)
        done = [before + counts.get(row, 0) for row, before in enumerate(done)]
    assert state.pool[:, 0].isnan().all() and state.pool[:, state.page_table[3]].isnan().all()


def among_columns(x):
    return torch.cat([x, x], dim=1)[:, x.shape[1] :]


@pytest.fixture
def few_programs(monkeypatch):
    """So that a program takes several runs."""
    for module in (convolution, scan):
        for name in ("SINGLE", "LONGER"):
            monkeypatch.setattr(module, name, getattr(module, name)._replace(programs=1 + (name == "SINGLE")))
    monkeypatch.setattr(scan, "ELEMENTS_AT_ONCE", 150)


@pytest.mark.usefixtures("few_programs")
@pytest.mark.parametrize("convolve", [convolution.convolve_reference, convolution.convolve_triton])
@pytest.mark.parametrize(("channels", "taps", "is_half"), [(300, 4, True), (20, 2, False), (64, 6, False)])
def test_convolution(convolve, channels, taps, is_half, half):
    dtype = half if is_half else torch.float32
    x, weight = torch.randn(ROWS, LENGTH, channels, dtype=dtype), torch.randn(channels, taps, dtype=dtype)
    bias, state = torch.randn(channels, dtype=dtype) if taps > 2 else None, stale_state(ROWS, (taps - 1) * channels)
    total = conv1d(pad(x.double().mT, (taps - 1, 0)), weight.double()[:, None], groups=channels).mT
    expected = silu(total if bias is None else total + bias)

    def run(lines, positions, runs):
        return convolve(among_columns(lines[0]), weight, bias, positions, state, runs)

    assert_steps_match(run, [x], expected, state, 1e-2 if is_half else 1e-5)
    assert state.pool.isfinite().sum() == 3 * (taps - 1) * channels


@pytest.mark.usefixtures("few_programs")
@pytest.mark.parametrize("selective_scan", [scan.selective_scan_reference, scan.selective_scan_triton])
@pytest.mark.parametrize(("channels", "modes", "is_half"), [(11, 3, False), (8, 16, True), (5, 40, False)])
def test_scan(selective_scan, channels, modes, is_half, half):
    dtype = half if is_half else torch.float32
    weights, state = scan_weights(channels, modes, dtype), stale_state(ROWS, channels * modes)
    sequences = [part.view(ROWS, LENGTH, -1) for part in scan_inputs(ROWS * LENGTH, channels, modes, dtype)]
    x, gate, steps, into, out_of = (part.double() for part in sequences)
    steps, current, sums = softplus(steps + weights.step_bias)[..., None], 0, []
    for at in range(LENGTH):
        push = steps[:, at] * x[:, at, :, None] * into[:, at, None]
        current = (-steps[:, at] * weights.log_rates.exp()).exp() * current + push
        sums.append((current * out_of[:, at, None]).sum(-1))
    expected = (torch.stack(sums, dim=1) + weights.skip * x) * silu(gate)

    def run(lines, positions, runs):
        inputs = ScanInputs(*lines)
        return selective_scan(inputs._replace(gate=among_columns(inputs.gate)), weights, positions, state, runs)

    assert_steps_match(run, sequences, expected, state, 1e-2 if is_half else 1e-4)
    assert state.pool.isfinite().sum() == 3 * channels * modes


@pytest.mark.parametrize(("rank", "modes"), [(160, 16), (3, 5)])
def test_split_and_norm(rank, modes, half):
    x = torch.randn(3, rank + 2 * modes, dtype=half)
    gains = [torch.randn(width, dtype=half) for width in (rank, modes, modes)]
    expected = split_and_norm_reference(x, gains, 1e-6)
    torch.testing.assert_close(split_and_norm_triton(x, gains, 1e-6), expected, atol=1e-2, rtol=2e-2)
