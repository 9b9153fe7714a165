"""Finds where a measured tile beats the rule, for the quantized projections of some common models."""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial

import torch

from cypris_kernels import card
from cypris_kernels.compiling import compiling_only
from cypris_kernels.packed.hopper import hopper_linear
from cypris_kernels.packed.layout import Layout, Packed
from cypris_kernels.packed.tiles import TOKEN_COUNTS, Product, VectorTile, ranked_tiles, vector_key, vector_rule
from cypris_kernels.packed.vector import vector_linear
from cypris_kernels.tile_table import Entries
from cypris_kernels.tuning.linear import after_norm, projections
from cypris_kernels.tuning.timing import copies_of, microseconds

VECTOR_TILES = [VectorTile(*tile) for tile in ((2, 2), (4, 2), (2, 4), (4, 4), (4, 4, 80), (4, 4, 128))]
HOPPER_CANDIDATES = 9
LEAST_GAIN = 1.03  # Less is noise.

Trials = dict[tuple[int, ...], Callable[[Packed], None]]  # By table entry. The rule's choice comes first.


def measure_packed() -> Entries:
    matrices = list(itertools.product(projections(heads=False), (4, 8))) if card.current().nvidia else []
    with compiling_only():
        for (outputs, columns, gated), bits in matrices:
            weight = random_weight(outputs, columns, bits)
            for _, trials in _all_trials(weight, gated):
                for multiply in trials.values():
                    multiply(weight)
    entries: Entries = {}
    for (outputs, columns, gated), bits in matrices:
        torch.cuda.empty_cache()
        weights = [random_weight(outputs, columns, bits) for _ in range(copies_of(outputs * columns * bits // 4))]
        x = torch.ones(1, 16, dtype=torch.float16)
        for key, trials in _all_trials(weights[0], gated):
            times = {
                entry: microseconds([partial(after_norm, x, partial(multiply, weight)) for weight in weights])
                for entry, multiply in trials.items()
            }
            by_rule, best = next(iter(times)), min(times, key=times.__getitem__)
            print(f"{key}: by rule {times[by_rule]:.1f}, best {times[best]:.1f} us")
            if times[best] * LEAST_GAIN < times[by_rule]:
                entries[key] = list(best)
    return entries


def random_weight(rows: int, columns: int, bits: int) -> Packed:
    layout = partial(Layout, inputs=columns, columns=columns, bits=bits, scale_dtype=torch.float16)
    chosen = layout(group=columns, kind="float8") if bits == 8 else layout(group=128, shift="zeros")
    weight = Packed.empty(chosen, rows, None, torch.device("cuda"))
    weight.low.random_(256).bitwise_and_(0xBF if bits == 8 else 0xFF)  # Without NaN.
    if weight.shifts is not None:  # Zero points take more registers, so what suits them suits a matrix without.
        weight.shifts.zero_()
    weight.scales.fill_(1 / math.sqrt(columns))
    return weight


def _all_trials(like: Packed, gated: bool) -> Iterator[tuple[str, Trials]]:
    outputs, columns, narrow = len(like), like.layout.columns, like.layout.bits == 8
    x = torch.randn(TOKEN_COUNTS[-1], columns, dtype=torch.float16)
    out = x.new_empty(len(x), outputs)
    vector = partial(vector_linear, out, x, bias=None, gated=gated)
    tiles = [vector_rule(columns), *VECTOR_TILES]
    yield vector_key(outputs, columns, like.layout.bits), {tile: partial(vector, tile=tile) for tile in tiles}

    inputs, scales = (x.to(torch.float8_e4m3fn), torch.ones(len(x))) if narrow else (x, None)
    for tokens in TOKEN_COUNTS if card.current().hopper else ():
        product = Product(tokens, outputs, columns, narrow)
        hopper = partial(hopper_linear, out, inputs[:tokens], scales, bias=None, gated=gated)
        ranked = ranked_tiles(product)[:HOPPER_CANDIDATES]
        yield product.key, {(*tile.shape, tile.fold, tile.splits): partial(hopper, tile=tile) for tile in ranked}
