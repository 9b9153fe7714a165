"""A quantized matrix of a checkpoint: known by its layout at first, and read a few rows at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from cypris_kernels.packed.layout import UNUSED, Layout, Packed, Unpacked
from cypris_workers.formats.fields import keeping_mappings

ROW_GRAIN = 256  # Pieces start on multiples of this, which no format's words or tiles straddle.
READ_AT_ONCE = 2**23  # Weights. It bounds the memory that unpacking takes beside the model.


@dataclass(frozen=True)
class Quantized:
    name: str  # The format, as the log shows it: "GPTQ 4-bit", "Q4_K".
    path: Path  # The file and the key of its codes, for errors.
    key: str
    rows: int
    layout: Layout
    # Unpacks rows on a device. Their codes are [rows, inputs], before any `order` is applied.
    read: Callable[[slice, torch.device], Unpacked]
    order: Tensor | None = None  # As in `Packed`.

    def __str__(self) -> str:
        return f"{self.key} in {self.path.name}"

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.layout.inputs

    def pieces(self, first: int, end: int, device: torch.device) -> list[slice]:
        most = READ_AT_ONCE if device.type == "cuda" else READ_AT_ONCE // 16  # malloc keeps what each reader has freed.
        at_once = max(1, most // (self.layout.columns * ROW_GRAIN)) * ROW_GRAIN
        return [slice(start, min(start + at_once, end)) for start in range(first, end, at_once)]

    @keeping_mappings()
    def fill(self, target: Packed, device: torch.device | None = None) -> None:
        """`device` does the unpacking. By default it is the target's own."""
        device = device or target.low.device
        order = None if target.order is None else target.order.to(device)
        for rows in self.pieces(0, self.rows, device):
            piece = self.read(rows, device)
            if order is not None:
                codes = piece.codes.index_select(1, order.clamp(min=0))
                piece = piece._replace(codes=codes.masked_fill_(order == UNUSED, 0))
            target[rows].write(piece)
