"""A rank's part of a checkpoint's tensor. Cuts may fall anywhere, also inside a word, a tile or a group."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from cypris_kernels.packed.layout import STEP, UNUSED, Layout, Unpacked
from cypris_workers.checkpoint.stored import Stored
from cypris_workers.formats.columns import Columns, arrange_by_index, arrange_evenly
from cypris_workers.formats.quantized import ROW_GRAIN, Quantized

Kept = range | Tensor  # Rising indices.

FAST_COLUMNS = 128  # Hopper's kernel takes multiples of this.


class Cut(NamedTuple):
    """None keeps all."""

    rows: Kept | None = None
    inputs: Kept | None = None

    def shape_of(self, whole: tuple[int, ...]) -> tuple[int, ...]:
        return (*(size if kept is None else len(kept) for size, kept in zip(whole, self, strict=False)), *whole[2:])

    def apply(self, source: Stored | Quantized) -> Stored | Quantized:
        if self.rows is None and self.inputs is None:
            return source
        if isinstance(source, Stored):
            return _cut_plain(source, self)
        narrowed = source if self.inputs is None else _cut_inputs(source, _indices(self.inputs))
        return _cut_rows(narrowed, _indices(range(source.rows) if self.rows is None else self.rows), source)


def _cut_plain(source: Stored, cut: Cut) -> Stored:
    kept = [range(size) if part is None else part for size, part in zip(source.shape, cut, strict=False)]
    index = tuple(slice(part.start, part.stop) if isinstance(part, range) else part for part in kept)
    return replace(source, shape=cut.shape_of(source.shape), read=lambda: source.read()[index])


def _cut_rows(source: Quantized, kept: Tensor, whole: Quantized) -> Quantized:
    """Reads pieces that the format can, each small enough at the width of the `whole` matrix."""

    def read(rows: slice, device: torch.device) -> Unpacked:
        wanted, pieces = kept[rows], []
        first, end = int(wanted[0]) // ROW_GRAIN * ROW_GRAIN, (int(wanted[-1]) // ROW_GRAIN + 1) * ROW_GRAIN
        for span in whole.pieces(first, min(end, source.rows), device):
            picks = (wanted[(wanted >= span.start) & (wanted < span.stop)] - span.start).to(device)
            pieces.append([None if part is None else part[picks] for part in source.read(span, device)])
        return Unpacked._make(None if parts[0] is None else torch.cat(parts) for parts in zip(*pieces, strict=True))

    return replace(source, rows=len(kept), read=read)


def _cut_inputs(source: Quantized, kept: Tensor) -> Quantized:
    """The kept inputs are grouped anew. A group that is cut has its scale on both sides."""
    layout, places = source.layout, _columns_of_inputs(source)[kept]
    columns = _regroup(places, layout)
    old_columns = places if columns.order is None else places[columns.order.clamp(min=0)]
    old_groups, old_steps = old_columns[:: columns.group] // layout.group, old_columns[::STEP] // STEP

    def read(rows: slice, device: torch.device) -> Unpacked:
        *parts, tables = source.read(rows, device)
        picks = zip(parts, (kept, old_groups, old_groups, old_steps), strict=True)
        return Unpacked._make([*(None if part is None else part[:, pick.to(device)] for part, pick in picks), tables])

    peak = layout.activation_peak if columns.order is None else None
    narrowed = replace(layout, inputs=len(kept), columns=columns.count, group=columns.group, activation_peak=peak)
    return replace(source, layout=narrowed, read=read, order=columns.order)


def _regroup(places: Tensor, layout: Layout) -> Columns:
    """`places` has the column of each kept input. No new group or step may span two of the old ones."""
    count, first = len(places), int(places[0])
    groups = places // layout.group
    if first % STEP == 0 and torch.equal(places, torch.arange(first, first + count)):
        return arrange_evenly(count, count if groups[0] == groups[-1] else math.gcd(layout.group, first))
    distinct, group_of = (places // STEP if layout.stepped else groups).unique(return_inverse=True)
    columns = arrange_by_index(group_of, len(distinct))
    if columns.order is None or len(distinct) == 1:
        return columns
    order = pad(columns.order, (0, -columns.count % FAST_COLUMNS), value=UNUSED)
    return Columns(len(order), columns.group, order)


def _columns_of_inputs(source: Quantized) -> Tensor:
    if source.order is None:
        return torch.arange(source.layout.inputs)
    return source.order.argsort()[-source.layout.inputs :]  # Padding sorts first.


def _indices(kept: Kept) -> Tensor:
    return torch.arange(kept.start, kept.stop) if isinstance(kept, range) else kept
