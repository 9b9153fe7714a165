"""Which tile the streaming kernels use for a product. None leaves it to cuBLAS."""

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


def linear_tile(tokens: int, weight: Tensor, gated: bool) -> LinearTile | None:
    outputs, inputs = weight.shape
    if tokens > TOKEN_COUNTS[-1] or weight.element_size() != 2 or inputs % 16:
        return None
    product = Product(next(count for count in TOKEN_COUNTS if count >= tokens), outputs, inputs, gated)
    if (measured := tile_table.measured(product.key)) is None:
        return default_tile(product)
    return LinearTile(product.tokens, *measured) if measured else None


def default_tile(product: Product) -> LinearTile | None:
    """The pattern of the measured tiles. Only on Hopper is it known to beat cuBLAS."""
    if not card.current().hopper or product.tokens > 64:
        return None
    if product.tokens == 1:
        return LinearTile(1, 4, 1024, 4)
    # Split only to reach idle multiprocessors. Fewer stages let two programs share one.
    blocks, multiprocessors = -(-product.outputs // 64), card.current().multiprocessors
    splits = max(1, min(4, multiprocessors // blocks, product.inputs // 1024))
    return LinearTile(product.tokens, 64, 128, 4, 6 if blocks <= multiprocessors else 4, splits)
