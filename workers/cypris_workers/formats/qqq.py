"""QQQ: 4-bit weights in tiles like Marlin's, with a scale for each output and perhaps one for each group."""

import math

import torch

from cypris_kernels.packed.layout import Unpacked
from cypris_workers.formats.fields import by_columns
from cypris_workers.formats.layer import SCALE_TYPES, Layer
from cypris_workers.formats.marlin import TILE_INPUTS, Tiling, channel_scales, group_scales, take_tiles, untile
from cypris_workers.formats.quantized import Quantized

GROUPED = Tiling(4, (0, 2, 0, 2, 1, 3, 1, 3), (0, 0, 8, 8, 0, 0, 8, 8))
PER_CHANNEL = Tiling(4, (0, 0, 1, 1, 2, 2, 3, 3), (8, 0, 8, 0, 8, 0, 8, 0))


def recognises(layer: Layer) -> bool:
    return layer.has_any("s_channel", "s_group")


def describe(layer: Layer) -> Quantized:
    tiles, channels = take_tiles(layer), layer.take("s_channel", SCALE_TYPES, (1, layer.rows))
    hint, found = layer.settings.get("group_size"), layer.find("s_group")
    grouped = math.prod(found.shape) > 0 if found else type(hint) is int and 0 < hint < layer.inputs
    groups = layer.take("s_group", SCALE_TYPES, (None, layer.rows)) if grouped else None
    layer.drop("s_group")
    columns = layer.columns(groups or channels, groups.shape[0] if groups else 1, hint)
    read_tiles, read_channels = by_columns(tiles, 4 * TILE_INPUTS), by_columns(channels)
    read_groups = by_columns(groups) if groups else None

    def read(rows: slice, device: torch.device) -> Unpacked:
        words, scales = read_tiles(rows, device), channel_scales(read_channels(rows, device)).float()
        if read_groups:
            return Unpacked(untile(words, GROUPED), scales * group_scales(read_groups(rows, device)))
        # These codes are signed, and stand for the high half of an int8.
        return Unpacked(untile(words, PER_CHANNEL) ^ 8, scales * 16)

    return layer.matrix("QQQ 4-bit", tiles, columns, read, bits=4, scale_dtype=torch.float32)
