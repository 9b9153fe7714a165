"""compressed-tensors: integers packed along the inputs, or plain int8 or FP8, under a scheme for each layer."""

import math
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cypris_proto.errors import StartupError
from cypris_workers.formats.fields import unpack_fields, words_for
from cypris_workers.formats.layer import WORDS, Layer, Settings, as_codes, centred
from cypris_workers.formats.quantized import Quantized
from cypris_workers.formats.scaled import BYTE_TYPES, Grid, scaled_matrix, take_grid

FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision", "dense")
WIDTHS = (4, 8, 2, 3, 5, 6)


def check_settings(settings: Settings) -> None:
    groups = _section(settings, "config_groups")
    for name in (settings.get("format"), *(_section(groups, group).get("format") for group in groups)):
        if name and name not in FORMATS:
            raise StartupError(f"the compressed-tensors format {name} is not supported")
    if (sparse := _section(settings, "sparsity_config").get("format")) not in (None, "dense"):
        raise StartupError(f"the sparse compressed-tensors format {sparse} is not supported")
    if transforms := _section(settings, "transform_config"):
        names = ", ".join(_section(transforms, "config_groups") or transforms)
        raise StartupError(f"compressed-tensors transforms (transform_config: {names}) are not supported")


def recognises(layer: Layer) -> bool:
    weight = layer.find("weight")
    if weight is None:
        return layer.has_any("weight_packed", "weight_scale", "weight_shape")
    return weight.dtype.itemsize == 1


def describe(layer: Layer) -> Quantized:
    scheme = find_scheme(layer)
    weights, activations = _section(scheme, "weights"), _section(scheme, "input_activations")
    peak = math.inf if activations.get("num_bits") == 8 and activations.get("type") == weights.get("type") else None
    is_packed = layer.has_any("weight_packed") or (layer.has_any("weight_shape") and not layer.has_any("weight"))
    if not is_packed:
        codes = layer.take("weight", BYTE_TYPES, (layer.rows, layer.inputs))
        grid = _take_grid(layer, weights)
        name = f"compressed-tensors {'int8' if codes.dtype == torch.int8 else 'FP8'}"
        zeros = _take_zeros(layer, weights, grid, 8 if codes.dtype == torch.int8 else None)
        return scaled_matrix(layer, name, codes, 8, grid, zeros=zeros, peak=peak)

    codes = layer.take("weight_packed", WORDS, (layer.rows, None))
    bits = next((bits for bits in WIDTHS if words_for(layer.inputs, bits) == codes.shape[1]), None)
    if bits is None:
        raise layer.misshapen(codes, "codes of 2 to 6 or 8 bits, with none between them")
    grid = _take_grid(layer, weights)

    def unpack(words: Tensor) -> Tensor:
        return as_codes(unpack_fields(words, bits, layer.inputs), bits)

    name, zeros = f"compressed-tensors {bits}-bit", _take_zeros(layer, weights, grid, bits)
    return scaled_matrix(layer, name, codes, bits, grid, unpack=unpack, zeros=zeros, peak=peak)


def _take_grid(layer: Layer, weights: Settings) -> Grid:
    if layer.has_any("weight_shape"):
        stated = layer.take("weight_shape", (torch.int64, torch.int32), (2,))
        if (shape := stated.read().tolist()) != [layer.rows, layer.inputs]:
            raise StartupError(f"{stated} is {shape}, but the config implies {[layer.rows, layer.inputs]}")
    index = layer.find("weight_g_idx")
    # An index that was never set is all -1.
    shuffled = bool((index.read() != -1).any()) if index else weights.get("actorder") in ("group", "dynamic", True)
    layer.drop("weight_g_idx")
    block = weights.get("block_structure") or (None, weights.get("group_size"))
    return take_grid(layer, "weight_scale", block, "weight_g_idx" if shuffled else None)


def _take_zeros(layer: Layer, weights: Settings, grid: Grid, bits: int | None) -> Callable[[], Tensor] | None:
    """None if they are all zero. `bits` is None for FP8, which can have no others."""
    found = layer.find("weight_zero_point")
    if not found and weights.get("symmetric", True):
        return None
    lines, groups = grid.shape
    if bits and found and found.dtype == torch.int32:
        stored = layer.take("weight_zero_point", WORDS, (words_for(lines, bits), groups))

        def read() -> Tensor:
            return centred(unpack_fields(stored.read().T, bits, lines), bits).T
    else:
        stored = layer.take("weight_zero_point", BYTE_TYPES, grid.scales.shape)

        def read() -> Tensor:
            return stored.read().view(torch.int8)

    if not read().any():
        return None
    if not bits or stored.dtype.is_floating_point:
        raise StartupError(f"{stored} is not zero, and FP8 weights with zero points are not supported")
    return read


def find_scheme(layer: Layer) -> Settings:
    """A target that is the layer's path beats a pattern, which beats a class."""
    groups = _section(layer.settings, "config_groups")
    kind = "Embedding" if layer.name.endswith("embed_tokens") else "Linear"
    for matches in (layer.name.__eq__, lambda target: matches_pattern(target, layer.name), kind.__eq__):
        for scheme in (_section(groups, group) for group in groups):
            if isinstance(targets := scheme.get("targets"), list) and any(map(matches, map(str, targets))):
                return scheme
    return {}


def matches_pattern(target: str, name: str) -> bool:
    try:
        return target.startswith("re:") and re.match(target.removeprefix("re:"), name) is not None
    except re.error as error:
        raise StartupError(f"the target {target!r} of the compressed-tensors config is not valid: {error}") from None


def _section(settings: Settings, key: str) -> dict[str, Any]:
    section = settings.get(key)
    return section if isinstance(section, dict) else {}
