"""What FP8 and compressed-tensors share: codes stored by output, under a grid of scales of any coarseness."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from cypris_kernels.packed.layout import Unpacked
from cypris_workers.checkpoint.stored import Stored
from cypris_workers.formats.columns import Columns
from cypris_workers.formats.layer import SCALE_TYPES, Layer
from cypris_workers.formats.quantized import Quantized

BYTE_TYPES = (torch.float8_e4m3fn, torch.int8)


@dataclass(frozen=True)
class Grid:
    """A scale for the whole tensor, or for each output, group or block."""

    scales: Stored
    shape: tuple[int, int]
    height: int  # Outputs that share a scale.
    columns: Columns

    def spread(self, values: Tensor, rows: slice, device: torch.device) -> Tensor:
        """[rows, groups], from a tensor with one value for each scale."""
        return values.reshape(self.shape)[torch.arange(rows.start, rows.stop) // self.height].to(device)


def block_sides(block: object) -> Sequence[int | None]:
    return block if isinstance(block, list | tuple) and len(block) == 2 else (None, None)


def take_grid(layer: Layer, suffix: str, block: object, index: str | None = None) -> Grid:
    """`block` is the config's word on the outputs and inputs that share a scale."""
    scales = layer.take(suffix, SCALE_TYPES, (), (1,), (layer.rows,), (None, None))
    lines, groups = (*scales.shape, 1, 1)[:2]
    height, width = block_sides(block)
    # Stored input scales are of no use: activations are not rounded at all, or else by each token's own peak.
    layer.drop("input_scale", "input_zero_point", "input_scale_ub", "activation_scale", "act_scale")
    height = layer.run_length(scales, layer.rows, lines, 1 if lines == layer.rows else height)
    return Grid(scales, (lines, groups), height, layer.columns(scales, groups, width, index))


def scaled_matrix(
    layer: Layer,
    name: str,
    codes: Stored,
    bits: int,
    grid: Grid,
    *,
    unpack: Callable[[Tensor], Tensor] = lambda lines: lines.view(torch.uint8),
    zeros: Callable[[], Tensor] | None = None,
    peak: float | None = None,
) -> Quantized:
    """`zeros` reads signed zero points in the grid's shape. `peak` is given if the scheme has 8-bit activations."""

    def read(rows: slice, device: torch.device) -> Unpacked:
        shifts = grid.spread(zeros(), rows, device) if zeros else None
        return Unpacked(unpack(codes.read()[rows].to(device)), grid.spread(grid.scales.read(), rows, device), shifts)

    scales_factor_out = bits == 8 and grid.columns.group == layer.inputs and grid.columns.order is None and not zeros
    return layer.matrix(
        name,
        codes,
        grid.columns,
        read,
        bits=bits,
        scale_dtype=grid.scales.dtype,
        kind="float8" if codes.dtype == torch.float8_e4m3fn else "integer",
        shift="zeros" if zeros else None,
        activation_peak=peak if scales_factor_out else None,
    )
