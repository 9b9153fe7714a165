"""Which kernels and tiles a mixture of experts gets: the measured ones, or else by rule.

First comes a height: the pairs of one expert that a tile takes. At 1, nothing is sorted. A product has one tile for
each height, and each costs a compilation, so the rule uses few heights.
"""

import math
from typing import NamedTuple

import triton
from torch import Tensor

from cypris_kernels import card, invariance, tile_table
from cypris_kernels.experts.products import Product
from cypris_kernels.experts.weights import Experts, Projection
from cypris_kernels.packed.decode import INVARIANT_TOKENS
from cypris_kernels.packed.gpu import suits_hopper
from cypris_kernels.packed.layout import Packed
from cypris_kernels.packed.tiles import Shape

SPARE_SHARED_BYTES = 2048
REGISTERS = 2**16  # Of a multiprocessor.

# Of packed experts on Hopper, by height. Stages are the most: there are as many as fit.
HOPPER_SHAPES = {
    shape.tokens: shape
    for shape in (
        Shape(16, 64, 256, 4, 80),
        Shape(32, 64, 256, 4, 80),
        Shape(64, 128, 128, 4, 80),
        Shape(128, 128, 128, 5, 168),
    )
}


class Tile(NamedTuple):
    tokens: int
    rows: int  # In a gated product, so many of the gate and as many of the up projection.
    columns: int
    warps: int
    stages: int = 1
    tail: int = 0  # An expert's last pairs take a tile of this height if they fit it.


def routing_tile(tokens: int, weight: Tensor) -> Tile:
    (count, hidden), size = weight.shape, weight.element_size()
    if tokens <= 4 and not invariance.required():
        return Tile(1, 1, min(2048, triton.next_power_of_2(hidden)), 1)
    warps = 4 if count <= 128 else 8  # One program holds all the scores of its tokens in registers.
    if tokens <= 512 or invariance.required():  # The tile orders the softmax's sum.
        return Tile(16, 16, 512 // size, warps, 3)
    return Tile(32, 64, 256 // size, warps, 3)


def height_key(pairs: int, experts: Experts) -> str:
    load = 2.0 ** math.ceil(math.log2(pairs / experts.count))
    return f"experts {experts.hidden}x{experts.width}, {experts.down.bits} bits, {load:g} pairs each"


def height_of(tokens: int, chosen: int, experts: Experts, element_size: int) -> int:
    height = _fastest_height(tokens, chosen, experts, element_size)
    if not invariance.required():
        return height
    packed = [part for part in (*experts.gate_up, experts.down) if isinstance(part.weight, Packed)]
    if all(hopper_shape(experts, part, 16, element_size) for part in packed):
        return max(height, 16)  # All heights that use matrix instructions give the same bits.
    return INVARIANT_TOKENS


def _fastest_height(tokens: int, chosen: int, experts: Experts, element_size: int) -> int:
    if tokens == 1:
        return 1
    load, plain = tokens * chosen / experts.count, experts.down.bits >= 16
    if element_size == 2 and (measured := tile_table.measured(height_key(tokens * chosen, experts))):
        return measured[0]
    if load >= 1 and hopper_shape(experts, experts.down, 16, element_size):
        return 16 if load <= 8 else 32 if load <= 20 else 64 if load <= 64 else 128
    if load <= (0.25 if plain else 1):  # Tiles unpack a weight at more than twice the cost.
        return 1
    if load <= 8 or tokens <= 16 or element_size == 4:
        return 16
    return 64 if load <= 48 or not (plain or card.current().hopper) else 128


def tile_key(product: Product, height: int) -> str:
    shape, bits = (
        f"{product.OUTPUTS}x{product.COLUMNS}{' gated' * product.GATED}",
        product.FORM.BITS if product.FORM else 16,
    )
    return f"experts {shape}, {bits} bits, {height} high"


def tile_of(product: Product, height: int, element_size: int, summed: int = 1) -> Tile:
    """`summed` counts the experts whose results one program adds up."""
    if element_size == 2 and (measured := tile_table.measured(tile_key(product, height))):
        return Tile(height, *measured)
    if height == 1:
        return _vector_rule(product, triton.next_power_of_2(summed))
    if element_size == 4:
        return Tile(height, 32, 32, 4, 2)
    tile = _grouped_rule(product, height)
    # Weights that are unpacked take one buffer, and all else one for each stage. Only Hopper needs that of the last.
    weights = 2 * tile.columns * tile.rows * (1 + product.GATED)
    stage = 2 * tile.columns * height + (weights * product.FORM.BITS // 16 if product.FORM else weights)
    room = card.current().shared_bytes - SPARE_SHARED_BYTES - (weights if product.FORM else 0)
    return tile._replace(stages=min(tile.stages, room // stage + (not card.current().hopper)))


def hopper_shape(experts: Experts, projection: Projection, height: int, element_size: int) -> Shape | None:
    """None unless the weights suit the ring. Its halves have multiples of 8 rows, and its rows of 16 bytes."""
    weight, shape = projection.weight, HOPPER_SHAPES.get(height)
    if not (shape and isinstance(weight, Packed) and suits_hopper(weight, element_size == 2)):
        return None
    planes = [plane for plane in (weight.low, weight.high) if plane is not None]
    if len(weight) // experts.count % 16 or any(plane.shape[1] % 16 for plane in planes):
        return None
    way_out = 32 * shape.rows if shape.tokens >= 64 else 0
    room = card.current().shared_bytes // programs_sharing(shape) - SPARE_SHARED_BYTES - way_out
    return shape.within(room, weight.layout.bits, element_size)


def programs_sharing(shape: Shape) -> int:
    """A multiprocessor. The warp that fetches takes the place of four."""
    return REGISTERS // (shape.registers * 32 * (shape.warps + 4))


def _vector_rule(product: Product, summed: int) -> Tile:
    """A thread has a few rows, and 16 bytes of each. Threads that shared columns would pass inputs between them."""
    if product.FORM is None:
        rows, unit, warps = 2, 8, 2 if summed == 1 else 8
    else:
        rows, unit, warps = 4, 16 if product.FORM.BITS == 8 else 32, 1 if summed == 1 else 2
    return Tile(1, rows, unit * max(1, 32 * warps // summed), warps)


def _grouped_rule(product: Product, height: int) -> Tile:
    """Two programs share one of Hopper's multiprocessors, unless rows are so long that a program's start is nothing."""
    sides, hopper = 1 + product.GATED, card.current().hopper
    if product.FORM:  # Unpacking is slower with a short last turn, and far slower with under 32 codes for a thread.
        columns, warps = 64 if product.COLUMNS % 128 and height <= 64 else 128, 4 if height <= 64 else 8
        return Tile(height, 2048 * warps // columns // sides, columns, warps, 3)
    if height == 16:
        return Tile(16, 64, 128, 4, 3 if product.GATED else 4)
    if height < 128:
        return Tile(height, 128 // sides, 64, 4, 4, tail=16)
    if hopper and product.COLUMNS >= 2048:
        return Tile(height, 256 // sides, 64, 8, 4, tail=32)
    return Tile(height, 128 // sides, 64, 4 if hopper else 8, 3, tail=32)
