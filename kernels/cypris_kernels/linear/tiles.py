"""Which tile the streaming kernels use for a product. None leaves it to cuBLAS."""

import math
from typing import NamedTuple

from torch import Tensor

from cypris_kernels import card, tile_table

TOKEN_COUNTS = (1, 16, 32, 64, 128)


class Product(NamedTuple):
    tokens: int  # One of TOKEN_COUNTS.
    outputs: int
    inputs: int
    gated: bool

    @property
    def key(self) -> str:
        return f"linear {self.outputs}x{self.inputs}{' gated' * self.gated}, {self.tokens} tokens"


class LinearTile(NamedTuple):
    tokens: int  # The most that it takes. A tile for one token uses no matrix instruction.
    outputs: int
    inputs: int
    warps: int
    stages: int = 1
    splits: int = 1  # Programs that share a block of outputs, each taking a part of the inputs.


# By outputs per multiprocessor. All programs should be resident at once, or else be small: a short second wave is dear.
_VECTOR_TILES = [
    (28, LinearTile(1, 4, 1024, 4)),
    (40, LinearTile(1, 8, 512, 4)),
    (96, LinearTile(1, 4, 512, 2)),
    (math.inf, LinearTile(1, 2, 1024, 2)),
]


def linear_tile(tokens: int, weight: Tensor, gated: bool) -> LinearTile | None:
    outputs, inputs = weight.shape
    if tokens > TOKEN_COUNTS[-1] or weight.element_size() != 2 or inputs % 16:
        return None
    product = Product(next(count for count in TOKEN_COUNTS if count >= tokens), outputs, inputs, gated)
    for each in (product, product._replace(gated=True)):  # With adapters, the gate comes after the product.
        if (measured := tile_table.measured(each.key)) is not None:
            return LinearTile(product.tokens, *measured) if measured else None
    return default_tile(product)


def default_tile(product: Product) -> LinearTile | None:
    """The pattern of the measured tiles. Only on Hopper is it known to beat cuBLAS."""
    if not card.current().hopper or product.tokens > 32:
        return None
    multiprocessors = card.current().multiprocessors
    if product.tokens == 1:
        return next(tile for most, tile in _VECTOR_TILES if product.outputs <= most * multiprocessors)
    # Split only to reach idle multiprocessors. Fewer stages let two programs share one.
    blocks = -(-product.outputs // 64)
    splits = max(1, min(4, multiprocessors // blocks, product.inputs // 1024))
    return LinearTile(product.tokens, 64, 128, 4, 6 if blocks <= multiprocessors else 4, splits)
