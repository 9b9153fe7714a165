"""Which kernel and tile a product gets. None leaves it to cuBLAS.

Matrix instructions add up a row in the order of its inputs, whatever the tile. So an invariant product may take any
tile that uses them and is not split. It cannot take cuBLAS, which splits as it sees fit.
"""

import math
from typing import NamedTuple

from torch import Tensor

from cypris_kernels import card, invariance, tile_table

TOKEN_COUNTS = (1, 16, 32, 64, 128)
FEWEST_WAVES = 2
LEAST_OCCUPANCY = 0.84


class Product(NamedTuple):
    tokens: int  # One of TOKEN_COUNTS.
    outputs: int
    inputs: int
    gated: bool

    @property
    def key(self) -> str:
        return f"linear {self.outputs}x{self.inputs}{' gated' * self.gated}, {self.tokens} tokens"


class StreamingTile(NamedTuple):
    tokens: int  # A tile for one token uses no matrix instruction.
    outputs: int
    inputs: int
    warps: int
    stages: int = 1
    splits: int = 1  # Programs that share a block of outputs, each taking a part of the inputs.


class PersistentTile(NamedTuple):
    tokens: int
    rows: int  # Of each half.
    inputs: int
    warps: int
    stages: int

    def waves(self, tokens: int, outputs: int) -> int:
        tiles = math.ceil(tokens / self.tokens) * math.ceil(outputs / 2 / self.rows)
        return math.ceil(tiles / card.current().multiprocessors)


# By outputs per multiprocessor. All programs should be resident at once, or else be small: a short second wave is dear.
_VECTOR_TILES = [
    (28, StreamingTile(1, 4, 1024, 4)),
    (40, StreamingTile(1, 8, 512, 4)),
    (96, StreamingTile(1, 4, 512, 2)),
    (math.inf, StreamingTile(1, 2, 1024, 2)),
]
LARGEST_TILE = PersistentTile(128, 128, 64, 8, 4)
# With each one's time on an H100, relative to the largest's.
PERSISTENT_TILES = {
    LARGEST_TILE: 1.0,
    PersistentTile(64, 128, 64, 4, 4): 0.55,  # With a bias, a fifth stage would not fit.
    PersistentTile(64, 64, 128, 4, 4): 0.42,
    PersistentTile(64, 32, 128, 4, 6): 0.33,
}


def linear_tile(tokens: int, weight: Tensor, gated: bool) -> StreamingTile | PersistentTile | None:
    if invariance.required():
        return _invariant_tile(tokens, weight, gated)
    if tokens <= TOKEN_COUNTS[-1] and (tile := _streaming_tile(tokens, weight, gated)):
        return tile
    return LARGEST_TILE if gated and _suits_persistent(weight) and _fills_the_card(tokens, len(weight)) else None


def default_tile(product: Product) -> StreamingTile | None:
    """The pattern of the measured tiles. Only on Hopper is it known to beat cuBLAS."""
    if not card.current().hopper or product.tokens > 32:
        return None
    multiprocessors = card.current().multiprocessors
    if product.tokens == 1:
        return next(tile for most, tile in _VECTOR_TILES if product.outputs <= most * multiprocessors)
    # Split only to reach idle multiprocessors. Fewer stages let two programs share one.
    blocks = -(-product.outputs // 64)
    splits = max(1, min(4, multiprocessors // blocks, product.inputs // 1024))
    return StreamingTile(product.tokens, 64, 128, 4, 6 if blocks <= multiprocessors else 4, splits)


def _streaming_tile(tokens: int, weight: Tensor, gated: bool) -> StreamingTile | None:
    outputs, inputs = weight.shape
    if weight.element_size() != 2 or inputs % 16:
        return None
    product = Product(next(count for count in TOKEN_COUNTS if count >= tokens), outputs, inputs, gated)
    for each in (product, product._replace(gated=True)):  # With adapters, the gate comes after the product.
        if (measured := tile_table.measured(each.key)) is not None:
            return StreamingTile(product.tokens, *measured) if measured else None
    return default_tile(product)


def _invariant_tile(tokens: int, weight: Tensor, gated: bool) -> StreamingTile | PersistentTile:
    if weight.element_size() == 4:
        return StreamingTile(16 if tokens <= 16 else 64, 32, 32, 4, 2)
    if tokens <= TOKEN_COUNTS[-1] and (tile := _streaming_tile(max(2, tokens), weight, gated)):
        return tile._replace(splits=1)
    if tokens <= 32:
        return StreamingTile(16 if tokens <= 16 else 32, 64, 128, 4, 6 if card.current().hopper else 4)
    if _suits_persistent(weight):
        return min(PERSISTENT_TILES, key=lambda tile: tile.waves(tokens, len(weight)) * PERSISTENT_TILES[tile])
    return StreamingTile(64, 64, 64, 4, 4) if tokens <= 256 else StreamingTile(128, 128, 32, 4, 4)


def _suits_persistent(weight: Tensor) -> bool:
    """The copy engine takes lines of whole 16 bytes."""
    outputs, inputs = weight.shape
    return card.current().hopper and weight.element_size() == 2 and not (outputs % 16 or inputs % 8)


def _fills_the_card(tokens: int, outputs: int) -> bool:
    """Where the largest tile leaves multiprocessors idle, cuBLAS has a better one."""
    waves, tile_results = LARGEST_TILE.waves(tokens, outputs), LARGEST_TILE.tokens * 2 * LARGEST_TILE.rows
    occupancy = tokens * outputs / (waves * card.current().multiprocessors * tile_results)
    return waves >= FEWEST_WAVES and occupancy >= LEAST_OCCUPANCY
