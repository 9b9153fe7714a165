"""Inputs for the Mamba kernels."""

import torch

from cypris_kernels.mamba.scan import ScanInputs, ScanWeights
from cypris_kernels.mamba.state import PagedState, Runs


def stale_state(rows, size, planes=2, words=24, start=40):
    """Rows with scattered pages, in a pool full of NaN."""
    pages = -(-(start + size) // (planes * words))
    table = (torch.randperm(rows * pages) + 1).view(rows, pages).int()
    return PagedState(torch.full((planes, rows * pages + 1, words), torch.nan), table, start)


def runs_of(counts):
    """`counts` has each row's tokens, in the step's order. The lists have some padding."""
    singles, longer, first = [], [], 0
    for row, count in counts.items():
        (singles if count == 1 else longer).append((first, row, count))
        first += count
    padded = [torch.tensor([*runs, (0, 0, 0)], dtype=torch.int32) for runs in (singles, longer)]
    return Runs(padded[0], padded[1] if longer else None)


def scan_weights(channels, modes, dtype):
    return ScanWeights(torch.randn(channels, modes), torch.randn(channels), (torch.randn(channels) - 2).to(dtype))


def scan_inputs(tokens, channels, modes, dtype):
    return ScanInputs(*(torch.randn(tokens, width, dtype=dtype) for width in [channels] * 3 + [modes] * 2))
