"""One layout for matrices that a quantizer wrote with the same settings, and that still came out different.

One may be symmetric by chance, or have its inputs in their own order, or need more padding.
"""

import math
from collections.abc import Collection
from dataclasses import replace

import torch
from torch.nn.functional import pad

from cypris_kernels.packed.layout import UNUSED, Layout, Unpacked
from cypris_workers.formats.quantized import Quantized


def common_layout(layouts: Collection[Layout]) -> Layout | None:
    """One that holds the weights of each exactly, unless their codes have different meanings."""
    first, *others = layouts
    if not others:
        return first
    meanings = {(each.bits, each.kind, each.table, each.shift == "offsets") for each in layouts}
    if len(meanings) > 1 or any(each.stepped or each.kind == "row tables" for each in layouts):
        return None
    return replace(
        first,
        columns=max(each.columns for each in layouts),
        group=math.gcd(*(each.group for each in layouts)),
        scale_dtype=first.scale_dtype if len({each.scale_dtype for each in layouts}) == 1 else torch.float32,
        shift=next((each.shift for each in layouts if each.shift), None),
        activation_peak=None,
    )


def conformed(source: Quantized, layout: Layout, *, ordered: bool) -> Quantized:
    """In the common layout, and with an order if it is to be `ordered`."""
    order = source.order
    if ordered and (order is None or len(order) < layout.columns):
        order = torch.arange(layout.inputs, dtype=torch.int32) if order is None else order
        order = pad(order, (0, layout.columns - len(order)), value=UNUSED)
    if source.layout == layout:
        return source if order is source.order else replace(source, order=order)

    def read(rows: slice, device: torch.device) -> Unpacked:
        piece, starts = source.read(rows, device), torch.arange(0, layout.columns, layout.group, device=device)
        groups = (starts // source.layout.group).clamp_(max=source.layout.groups - 1)
        scales, shifts = piece.scales[:, groups], None if piece.shifts is None else piece.shifts[:, groups]
        if layout.shift and shifts is None:
            shifts = torch.zeros_like(scales, dtype=torch.int8)
        return Unpacked(piece.codes, scales, shifts)

    return replace(source, layout=layout, read=read, order=order)
