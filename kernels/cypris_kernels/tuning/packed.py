"""Finds where a measured tile beats the estimate, for quantized projections on Hopper."""

import itertools
import math
from functools import partial

import torch
from torch import Tensor

from cypris_kernels import card
from cypris_kernels.compiling import compiling_only
from cypris_kernels.packed.hopper import hopper_linear
from cypris_kernels.packed.layout import Layout, Packed
from cypris_kernels.packed.tiles import TOKEN_COUNTS, HopperTile, Product, ranked_tiles
from cypris_kernels.tile_table import Entries
from cypris_kernels.tuning.linear import after_norm, projections
from cypris_kernels.tuning.timing import copies_of, microseconds

CANDIDATES = 7
LEAST_GAIN = 1.03  # Less is noise.


def measure_packed() -> Entries:
    entries: Entries = {}
    if not card.current().hopper:
        return entries
    matrices = list(itertools.product(projections(heads=False), (False, True)))
    with compiling_only():
        for (outputs, columns, gated), narrow in matrices:
            weight = _random_weight(outputs, columns, narrow)
            for tokens in TOKEN_COUNTS:
                for launch in _launches(Product(tokens, outputs, columns, narrow), gated, [weight]).values():
                    launch[0]()
    for (outputs, columns, gated), narrow in matrices:
        torch.cuda.empty_cache()
        copies = min(12, copies_of(outputs * columns * (2 if narrow else 1)))
        weights = [_random_weight(outputs, columns, narrow) for _ in range(copies)]
        for tokens in TOKEN_COUNTS:
            product = Product(tokens, outputs, columns, narrow)
            times = {tile: microseconds(list(own)) for tile, own in _launches(product, gated, weights).items()}
            estimated, best = next(iter(times)), min(times, key=times.__getitem__)
            print(f"{product.key}: by estimate {times[estimated]:.1f}, best {times[best]:.1f} us")
            if times[best] * LEAST_GAIN < times[estimated]:
                entries[product.key] = [*best.shape, best.fold, best.splits]
    return entries


def _random_weight(rows: int, columns: int, narrow: bool) -> Packed:
    layout = partial(Layout, inputs=columns, columns=columns, scale_dtype=torch.float16)
    chosen = layout(bits=8, group=columns, kind="float8") if narrow else layout(bits=4, group=128)
    weight = Packed.empty(chosen, rows, None, torch.device("cuda"))
    weight.low.random_(256).bitwise_and_(0xBF if narrow else 0xFF)  # Without NaN.
    weight.scales.fill_(1 / math.sqrt(columns))
    return weight


def _launches(product: Product, gated: bool, weights: list[Packed]) -> dict[HopperTile, list[partial[None]]]:
    x = torch.randn(product.tokens, product.columns, dtype=torch.float16)
    out, scales = x.new_empty(product.tokens, product.outputs), torch.ones(product.tokens) if product.narrow else None
    inputs: Tensor = x.to(torch.float8_e4m3fn) if product.narrow else x
    return {
        tile: [
            partial(after_norm, x, partial(hopper_linear, out, inputs, scales, w, None, gated, tile)) for w in weights
        ]
        for tile in ranked_tiles(product)[:CANDIDATES]
    }
