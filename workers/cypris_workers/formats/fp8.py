"""FP8 weights with a scale for the tensor, for each output (fbgemm) or for each block; and making them at load."""

import math
from dataclasses import replace

import torch

from cypris_kernels.packed.layout import Unpacked
from cypris_workers.checkpoint.stored import Stored
from cypris_workers.formats.columns import arrange_evenly
from cypris_workers.formats.layer import SCALE_TYPES, Layer
from cypris_workers.formats.quantized import Quantized
from cypris_workers.formats.scaled import block_sides, scaled_matrix, take_grid

FP8 = torch.float8_e4m3fn
FBGEMM_PEAK = 1200.0  # Its bound, where the config gives none.


def recognises(layer: Layer) -> bool:
    weight = layer.find("weight")
    is_float8 = weight is not None and weight.dtype.is_floating_point and weight.dtype.itemsize == 1
    return is_float8 and "config_groups" not in layer.settings


def describe(layer: Layer) -> Quantized:
    weight = layer.take("weight", [FP8], (layer.rows, layer.inputs))
    block = layer.settings.get("weight_block_size")
    inverse = layer.has_any("weight_scale_inv") or (block and not layer.has_any("weight_scale"))
    grid = take_grid(layer, "weight_scale_inv" if inverse else "weight_scale", block)
    grid = replace(grid, scales=_as_factors(layer, grid.scales))
    return scaled_matrix(layer, "FP8", weight, 8, grid, peak=_activation_peak(layer))


def describe_stack(layer: Layer, stack: str, count: int) -> Quantized:
    """As transformers 5 holds experts. Each has a grid of scales of its own."""
    rows = layer.rows // count
    weight = layer.take(stack, [FP8], (count, rows, layer.inputs))
    scales = _as_factors(layer, layer.take(f"{stack}_scale_inv", SCALE_TYPES, (count, None, None)))
    layer.drop(f"{stack}_activation_scale")
    height, width = block_sides(layer.settings.get("weight_block_size"))
    height = layer.run_length(scales, rows, scales.shape[1], height)

    def read(piece: slice, device: torch.device) -> Unpacked:
        lines = torch.arange(piece.start, piece.stop, piece.step)
        own = scales.read()[lines // rows, lines % rows // height]
        return Unpacked(weight.read().flatten(0, 1)[piece].to(device).view(torch.uint8), own.to(device))

    columns = layer.columns(scales, scales.shape[2], width)
    return layer.matrix("FP8", weight, columns, read, bits=8, scale_dtype=scales.dtype, kind="float8")


def quantize(layer: Layer, weight: Stored) -> Quantized:
    """With a scale for each output."""

    def read(rows: slice, device: torch.device) -> Unpacked:
        values = weight.read()[rows].to(device).to(torch.float32, copy=True)
        peaks = torch.linalg.vector_norm(values, math.inf, dim=1, keepdim=True)
        scales = (peaks / torch.finfo(FP8).max).clamp_(min=torch.finfo(torch.float32).tiny)
        return Unpacked(values.div_(scales).to(FP8).view(torch.uint8), scales)

    columns = arrange_evenly(layer.inputs, layer.inputs)
    peak = math.inf if columns.order is None else None
    layout = {"bits": 8, "scale_dtype": torch.float32, "kind": "float8", "activation_peak": peak}
    return layer.matrix("FP8 (quantized while loading)", weight, columns, read, **layout)


def _as_factors(layer: Layer, scales: Stored) -> Stored:
    """Despite its name, weight_scale_inv multiplies too, except in GPTQModel's files, which say so."""
    if layer.settings.get("weight_scale_semantics") != "inverse":
        return scales
    return replace(scales, dtype=torch.float32, read=lambda: 1 / scales.read().float())


def _activation_peak(layer: Layer) -> float | None:
    method, bound = layer.settings.get("quant_method"), layer.settings.get("activation_scale_ub")
    if method == "fbgemm_fp8":
        return float(bound) if isinstance(bound, int | float) and bound > 0 else FBGEMM_PEAK
    return math.inf if method == "fp8" else None
