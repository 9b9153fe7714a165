"""Lays a layer's inputs out in the equal, aligned groups that the kernels need, whatever groups the file has."""

from dataclasses import dataclass

import torch
from torch import Tensor

from cypris_kernels.packed.layout import STEP, UNUSED
from cypris_kernels.packed.planes import BLOCK

GROUP_COST = 6  # A scale and a zero take about as much memory as this many codes.


@dataclass(frozen=True)
class Columns:
    count: int
    group: int
    order: Tensor | None = None  # As in `Packed`.
    sources: Tensor | None = None  # The file's group for each of ours, unless they are the same.


def arrange_evenly(inputs: int, group: int) -> Columns:
    """For groups that are runs of `group` inputs."""
    if group < inputs and group % STEP:
        return _sort_and_pad(torch.arange(inputs) // group)
    count = _round_up(inputs, BLOCK)
    group = count if group >= inputs else group
    if count == inputs:
        return Columns(count, group)
    order = torch.arange(count, dtype=torch.int32)
    sources = torch.arange(-(-count // group)).clamp(max=(inputs - 1) // group)
    return Columns(count, group, order.masked_fill(order >= inputs, UNUSED), sources)


def arrange_by_index(group_of: Tensor, groups: int) -> Columns:
    """`group_of` is int64, with a value below `groups` for each input."""
    inputs, run = len(group_of), int((group_of == 0).sum())
    if run and -(-inputs // run) == groups and torch.equal(group_of, torch.arange(inputs) // run):
        return arrange_evenly(inputs, run)
    return _sort_and_pad(group_of)


def _sort_and_pad(group_of: Tensor) -> Columns:
    """Each of the file's groups becomes as many of ours as it fills, of the width that takes the least memory."""
    sizes = torch.bincount(group_of)
    widths = torch.arange(STEP, int(sizes.max()) + STEP, STEP)
    costs = (-(-sizes // widths[:, None])).sum(1) * (widths + GROUP_COST) - (-sizes[-1] % widths)
    width = int(widths[costs.argmin()])
    pieces = -(-sizes // width)
    padding = pieces * width - sizes
    sorted_groups, inputs = group_of.sort(stable=True)
    places = torch.arange(len(inputs)) + (padding.cumsum(0) - padding)[sorted_groups]
    count = _round_up(int(places[-1]) + 1, BLOCK)
    order = torch.full((count,), UNUSED, dtype=torch.int32).index_copy_(0, places, inputs.int())
    sources = torch.repeat_interleave(pieces)
    return Columns(count, width, order, sources[torch.arange(-(-count // width)).clamp(max=len(sources) - 1)])


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
