"""Which tile a packed product gets: the measured one, or else the cheapest by rule or estimate."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from cypris_kernels import card, invariance, tile_table
from cypris_kernels.linear.epilogue import MOST_SPLIT_BLOCKS

TOKEN_COUNTS = (4, 8, 16, 32, 64, 128, 192, 256, 384, 512)  # Measured. Beyond them, counts go up by GRAIN.
GRAIN = 128
SPLITS = (1, 2, 4)
MOST_FOLDED_TOKENS = 32
MOST_STAGES = 8  # They fill a multiprocessor, so that no two programs share one while others idle.
SPARE_SHARED_BYTES = 9 * 1024  # For barriers, and for the result's way out.


class VectorTile(NamedTuple):
    rows: int  # Of each half.
    warps: int  # They lie side by side along a row.
    registers: int = 0  # Or as many as the compiler likes. A few too many can cost a second wave of programs.


class Product(NamedTuple):
    tokens: int  # Rounded up.
    outputs: int
    columns: int
    narrow: bool  # Whether the tokens have 8 bits.

    @property
    def key(self) -> str:
        return f"{'8-bit' if self.narrow else 'packed'} {self.outputs}x{self.columns}, {self.tokens} tokens"


class Shape(NamedTuple):
    """Each costs a compilation, so there are few."""

    tokens: int
    rows: int
    columns: int  # Of a stage.
    stages: int
    registers: int  # The mean over all its threads. Fewer let more programs share a multiprocessor.

    @property
    def warps(self) -> int:
        return self.rows // 16

    def within(self, shared_bytes: int, bits: int, token_bytes: int) -> "Shape":
        """With no more stages than fit."""
        stage_bytes = self.columns * (self.tokens * token_bytes + self.rows * bits // 8)
        return self._replace(stages=min(self.stages, shared_bytes // stage_bytes))


class HopperTile(NamedTuple):
    shape: Shape
    fold: int = 1
    splits: int = 1

    @property
    def sums_in_order(self) -> bool:
        """All such tiles give the same bits."""
        return self.fold == self.splits == 1


class Costs(NamedTuple):
    """Microseconds of a multiprocessor, fitted to timings on an H200."""

    columns: float  # For 1024 of them.
    idle: float  # Likewise: what is lost unless another program runs beside it.
    program: float
    split: float


FEW_TOKENS, FEW_TOKENS_WITH_ROOM = Shape(8, 128, 256, 4, 80), Shape(16, 64, 256, 4, 80)
UNPACKING_SHAPES = {
    FEW_TOKENS: Costs(1.4, 1.0, 0.7, 3.9),
    FEW_TOKENS_WITH_ROOM: Costs(1.0, 1.1, 0.7, 0.6),
    Shape(32, 64, 256, 4, 80): Costs(1.1, 1.0, 0.7, 1.5),
    Shape(32, 128, 256, 3, 80): Costs(1.9, 1.2, 0.8, 3.9),
    Shape(64, 64, 256, 4, 104): Costs(2.1, 0.0, 1.3, 2.4),
    Shape(64, 128, 128, 4, 80): Costs(2.9, 1.2, 1.5, 4.2),
    Shape(128, 64, 128, 3, 128): Costs(3.3, 0.5, 0.5, 3.3),
    Shape(128, 128, 128, 5, 168): Costs(5.5, 0.0, 2.2, 8.1),
    Shape(256, 128, 128, 3, 168): Costs(9.5, 0.0, 3.2, 17.0),
}
NARROW_SHAPES = {
    Shape(32, 64, 256, 4, 64): Costs(1.1, 0.6, 0.1, 1.4),
    Shape(32, 64, 256, 8, 64): Costs(1.2, 0.0, 1.0, 2.3),
    Shape(64, 64, 256, 3, 64): Costs(1.2, 0.8, 0.5, 1.8),
    Shape(64, 64, 256, 6, 64): Costs(1.3, 0.0, 1.2, 2.1),
    Shape(128, 64, 256, 4, 128): Costs(2.0, 0.0, 1.2, 3.1),
    Shape(128, 128, 128, 6, 168): Costs(2.6, 0.0, 2.4, 5.5),
    Shape(256, 128, 128, 4, 168): Costs(4.8, 0.0, 4.4, 8.5),
}


def vector_key(outputs: int, columns: int, bits: int) -> str:
    return Product(1, outputs, columns, narrow=bits == 8).key


def vector_tile(outputs: int, columns: int, bits: int) -> VectorTile:
    """Codes in two planes take more registers than those that were measured."""
    measured = bits in (4, 8) and tile_table.measured(vector_key(outputs, columns, bits))
    return VectorTile(*measured) if measured else vector_rule(columns)


def vector_rule(columns: int) -> VectorTile:
    return VectorTile(2, 1 if columns <= 1024 else 2 if columns <= 8192 else 4)


def hopper_tile(
    tokens: int, outputs: int, columns: int, bits: int, *, narrow: bool, intricate: bool = False
) -> HopperTile | None:
    """None if no tile divides the matrix. Unpacking an `intricate` one takes more registers than FEW_TOKENS has."""
    rounded = next((count for count in TOKEN_COUNTS if count >= tokens), -(-tokens // GRAIN) * GRAIN)
    product = Product(rounded, outputs, columns, narrow)
    allowed = (tile for tile in _by_preference(product) if tile.sums_in_order or not invariance.required())
    if not (tile := next(allowed, None)):
        return None
    if intricate and tile.shape == FEW_TOKENS:
        tile = tile._replace(shape=FEW_TOKENS_WITH_ROOM)
    if invariance.required() and _blocks(product, tile) <= card.current().multiprocessors:
        tile = tile._replace(shape=tile.shape._replace(stages=MOST_STAGES))
    room = card.current().shared_bytes - SPARE_SHARED_BYTES
    return tile._replace(shape=tile.shape.within(room, bits, 1 if narrow else 2))


def _by_preference(product: Product) -> Iterator[HopperTile]:
    if measured := tile_table.measured(product.key):
        yield HopperTile(Shape(*measured[:-2]), *measured[-2:])
    yield from ranked_tiles(product)


@functools.cache
def ranked_tiles(product: Product) -> list[HopperTile]:
    """All that can do the product, the cheapest first."""
    times: dict[HopperTile, float] = {}
    for shape, costs in (NARROW_SHAPES if product.narrow else UNPACKING_SHAPES).items():
        tiles = [HopperTile(shape, 1, splits) for splits in SPLITS]
        if not product.narrow and product.tokens <= MOST_FOLDED_TOKENS and shape.warps == 4:
            tiles += [HopperTile(shape, fold) for fold in (2, 4) if fold * product.tokens == shape.tokens]
        times |= {tile: _estimate(product, tile, costs) for tile in tiles}
    return sorted((tile for tile, time in times.items() if time < math.inf), key=times.__getitem__)


def _blocks(product: Product, tile: HopperTile) -> int:
    shape, fold, _ = tile
    return math.ceil(product.tokens * fold / shape.tokens) * math.ceil(product.outputs * fold / shape.rows)


def _estimate(product: Product, tile: HopperTile, costs: Costs) -> float:
    shape, fold, splits = tile
    turns, rest = divmod(product.columns, shape.columns * fold)
    blocks = _blocks(product, tile)
    if rest or product.outputs % 16 or (splits > 1 and (turns < splits or blocks > MOST_SPLIT_BLOCKS)):
        return math.inf
    if shape == FEW_TOKENS and product.tokens > shape.tokens:  # Its cost holds only where one tile has all tokens.
        return math.inf
    if product.tokens > TOKEN_COUNTS[-1] and shape.tokens * shape.rows < 128 * 128:  # The L2 cache would bound it.
        return math.inf
    programs, span = (
        math.ceil(blocks * splits / card.current().multiprocessors),
        math.ceil(turns / splits) * shape.columns / 1024,
    )
    return programs * (span * costs.columns + costs.program + (splits > 1) * costs.split) + span * costs.idle
