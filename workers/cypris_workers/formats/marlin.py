"""Symmetric 4-bit weights, saved in the order in which the Marlin kernel reads them."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from cypris_kernels.packed.layout import Unpacked
from cypris_workers.checkpoint.stored import Stored
from cypris_workers.formats.fields import by_columns, unpack_fields
from cypris_workers.formats.layer import SCALE_TYPES, WORDS, Layer
from cypris_workers.formats.quantized import Quantized

TILE_INPUTS, TILE_ROWS = 16, 64  # A tile is 128 words of one line.


class Tiling(NamedTuple):
    """Where the eight nibbles of a word lie in their tile, relative to the word's own input and row."""

    stride: int  # Inputs from one thread's words to the next one's.
    inputs: tuple[int, ...]
    rows: tuple[int, ...]


MARLIN = Tiling(2, (0, 8, 0, 8, 1, 9, 1, 9), (0, 0, 8, 8, 0, 0, 8, 8))


def recognises(layer: Layer) -> bool:
    return layer.has_any("B", "s")


def describe(layer: Layer) -> Quantized:
    tiles, scales = take_tiles(layer), layer.take("s", SCALE_TYPES, (None, layer.rows))
    columns = layer.columns(scales, scales.shape[0], layer.settings.get("group_size"))
    read_tiles, read_scales = by_columns(tiles, 4 * TILE_INPUTS), by_columns(scales)
    restore = channel_scales if scales.shape[0] == 1 else group_scales

    def read(rows: slice, device: torch.device) -> Unpacked:
        return Unpacked(untile(read_tiles(rows, device), MARLIN), restore(read_scales(rows, device)))

    return layer.matrix("Marlin 4-bit", tiles, columns, read, bits=4, scale_dtype=scales.dtype)


def take_tiles(layer: Layer) -> Stored:
    tiles = layer.take("B", WORDS, (layer.inputs // TILE_INPUTS, 2 * layer.rows))
    if layer.inputs % TILE_INPUTS or layer.rows % TILE_ROWS:
        raise layer.misshapen(tiles, f"another format: tiles have {TILE_INPUTS} inputs and {TILE_ROWS} outputs")
    layer.drop("workspace", "reduce_buffer")  # The kernels' scratch.
    return tiles


def untile(words: Tensor, tiling: Tiling) -> Tensor:
    """[rows, inputs] codes."""
    nibbles = unpack_fields(words, 4, 8 * words.shape[1]).view(-1, TILE_ROWS * TILE_INPUTS)
    tiles = nibbles.index_select(1, _nibble_of_weight(tiling).to(words.device))
    return tiles.view(len(words), -1, TILE_INPUTS).transpose(0, 1).flatten(1)


def group_scales(shuffled: Tensor) -> Tensor:
    """[rows, groups] from [groups, rows], in which each 64 are an 8 by 8 square transposed."""
    return shuffled.reshape(len(shuffled), -1, 8, 8).transpose(2, 3).flatten(1).T


def channel_scales(shuffled: Tensor) -> Tensor:
    """[rows, 1] from [1, rows], in which each 32 are a 4 by 4 square of pairs transposed."""
    return shuffled.reshape(1, -1, 4, 4, 2).transpose(2, 3).flatten(1).T


@functools.cache
def _nibble_of_weight(tiling: Tiling) -> Tensor:
    word = torch.arange(128)[:, None]
    thread = word // 4
    inputs = tiling.stride * (thread % 4) + torch.tensor(tiling.inputs)
    rows = 16 * (word % 4) + thread // 4 + torch.tensor(tiling.rows)
    return (rows * TILE_INPUTS + inputs).flatten().argsort()
