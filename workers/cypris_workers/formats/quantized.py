"""A quantized matrix of a checkpoint: known by its layout at first, and read a few rows at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from cypris_kernels.packed.layout import UNUSED, Layout, Packed, Unpacked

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

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.layout.inputs

    def fill(self, target: Packed) -> None:
        most = READ_AT_ONCE if target.low.is_cuda else READ_AT_ONCE // 16  # malloc keeps what each reader has freed.
        at_once = max(1, most // (self.layout.columns * ROW_GRAIN)) * ROW_GRAIN
        for first in range(0, self.rows, at_once):
            rows = slice(first, min(first + at_once, self.rows))
            piece = self.read(rows, target.low.device)
            if target.order is not None:
                codes = piece.codes.index_select(1, target.order.clamp(min=0))
                piece = piece._replace(codes=codes.masked_fill_(target.order == UNUSED, 0))
            target[rows].write(piece)
