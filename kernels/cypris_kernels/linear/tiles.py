"""The shipped table of linear tiles. `make tiles` measures it again on the card at hand."""

import functools
import json
import math
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from cypris_kernels import card

TABLE_PATH = Path(__file__).with_name("tiles.json")
TOKEN_COUNTS = (1, 16, 32, 64, 128)


class Shape(NamedTuple):
    outputs: int
    inputs: int
    gated: bool


class LinearTile(NamedTuple):
    tokens: int  # The most that it takes. A tile for one token uses no matrix instruction.
    outputs: int
    inputs: int
    warps: int
    stages: int
    prefetch: int  # Elements of each row to ask the L2 cache for, ahead of the inputs.
    splits: int = 1  # Programs that share a block of outputs, each taking a part of the inputs.


def linear_tile(tokens: int, weight: Tensor, gated: bool) -> LinearTile | None:
    """None leaves the product to cuBLAS, as on every card that the table was not measured for."""
    outputs, inputs = weight.shape
    if tokens > TOKEN_COUNTS[-1] or weight.element_size() != 2 or inputs % 16 or not card.current().hopper:
        return None
    return _tiles_for(Shape(outputs, inputs, gated)).get(next(count for count in TOKEN_COUNTS if count >= tokens))


@functools.cache
def _tiles_for(shape: Shape) -> dict[int, LinearTile]:
    """A shape that is not in the table takes the tiles of the nearest that is."""

    def distance(entry: tuple[list[int], list[list[int]]]) -> float:
        (outputs, inputs, _), _ = entry
        return 2 * abs(math.log(outputs / shape.outputs)) + abs(math.log(inputs / shape.inputs))

    _, tiles = min(json.loads(TABLE_PATH.read_text()), key=distance)
    return {tile[0]: LinearTile(*tile) for tile in tiles}
