"""Finds where measured tiles and heights beat the rule, for some common mixtures of experts.

Run alone, it takes the names of models, and changes only their entries in the table.
"""

import contextlib
import math
import sys
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from cypris_kernels import card, tile_table
from cypris_kernels.compiling import compiling_only
from cypris_kernels.experts import Experts, Projection, Router, Routing, mix_experts
from cypris_kernels.experts.products import prepare
from cypris_kernels.experts.routing import route_triton
from cypris_kernels.experts.tiles import height_key, height_of, hopper_shape, tile_key
from cypris_kernels.tile_table import Entries
from cypris_kernels.tuning.packed import LEAST_GAIN, random_weight
from cypris_kernels.tuning.timing import microseconds

# Experts, how many are chosen, hidden size, width and bits.
MODELS = {
    "qwen3-30b": (128, 8, 2048, 768, 16),
    "qwen3-30b-int4": (128, 8, 2048, 768, 4),
    "qwen3-30b-fp8": (128, 8, 2048, 768, 8),
    "mixtral": (8, 2, 4096, 14336, 16),
}
TOKEN_COUNTS = [2**power for power in range(13)]
LOADS = {1: 0, 16: 2, 32: 16, 64: 32, 128: 128}  # By height: the pairs of each expert at which its tiles are timed.
STEPS = 8  # In a graph. Each has other tokens, and so other experts than the L2 cache holds.

# Rows, columns, warps and stages. Of gated products, half as many rows are tried too.
VECTOR_TILES = [(2, 256, 4), (2, 256, 8), (4, 256, 4), (4, 256, 8), (2, 512, 2), (4, 512, 2), (2, 1024, 4)]
VECTOR_TILES += [(4, 1024, 1), (4, 1024, 2), (4, 1024, 4), (2, 2048, 4), (4, 2048, 2), (4, 128, 1), (8, 256, 2)]
SHORT_TILES = [(64, 128, 4, 3), (64, 128, 4, 5), (64, 256, 4, 3), (128, 64, 4, 4), (128, 64, 4, 6), (128, 128, 8, 3)]
TALL_TILES = [(128, 64, 4, 3), (128, 64, 8, 3), (128, 64, 8, 5), (128, 128, 8, 3), (256, 64, 8, 3), (256, 64, 8, 4)]


class Bench:
    def __init__(self, count: int, chosen: int, hidden: int, width: int, bits: int) -> None:
        self._chosen = chosen
        self._router = Router(Routing(chosen, renormalized=True), _plain(count, hidden))
        gate_up, down = _projection(count * 2 * width, hidden, bits), _projection(count * hidden, width, bits)
        self._experts, self._bytes = Experts(count, (gate_up,), down), gate_up.weight.nbytes + down.weight.nbytes
        self._x = torch.randn(STEPS, TOKEN_COUNTS[-1], hidden, dtype=torch.bfloat16)
        self.entries: Entries = {}

    def tune(self) -> None:
        with contextlib.suppress(OutOfResources), compiling_only():  # Loading ends at a tile that is too large.
            for tokens, fixed, key, candidates in self._tile_trials():
                for tile in candidates:
                    with tile_table.trying(fixed | {key: tile}):
                        mix_experts(self._x[0, :tokens], self._router, self._experts)
        for trial in self._tile_trials():
            self._keep_best(*trial)
        for tokens in TOKEN_COUNTS[1:]:
            load = tokens * self._chosen / self._experts.count
            heights = [[height] for height in LOADS if load <= 2 * height or height == max(LOADS)]
            self._keep_best(tokens, {}, height_key(tokens * self._chosen, self._experts), heights)

    def report(self) -> None:
        """Bandwidth counts each chosen expert once, and the time includes routing."""
        experts = self._experts
        for tokens in TOKEN_COUNTS:
            time = self._time(tokens, {})
            read = sum(len(route_triton(x, self._router).experts.unique()) for x in self._x[:, :tokens]) / STEPS
            flops = 6 * tokens * self._chosen * experts.hidden * experts.width
            with tile_table.trying(self.entries):
                height = height_of(tokens, self._chosen, experts, 2)
            rates = f"{read / experts.count * self._bytes / time / 1e6:.2f} TB/s, {flops / time / 1e6:.0f} TFLOP/s"
            print(f"{tokens} tokens, {height} high: {time:.1f} us, {rates}")

    def _tile_trials(self) -> Iterator[tuple[int, Entries, str, list[list[int]]]]:
        """Tokens, the entry that fixes their height, and a product's key and candidates."""
        experts, chosen = self._experts, torch.zeros(1, 1)
        for height, load in LOADS.items():
            tokens = max(1, load * experts.count // self._chosen)
            tiles = VECTOR_TILES if height == 1 else TALL_TILES if height == 128 else SHORT_TILES
            tails = [()] if height <= 16 or experts.down.bits < 16 else [(max(16, height // 4),), (0,)]
            for projection in (*experts.gate_up, experts.down):
                if hopper_shape(experts, projection, height, 2):  # It has one for each height.
                    continue
                _, product = prepare(torch.empty(1, projection.inputs), experts, projection, chosen)
                halved = [(rows // 2, *rest) for rows, *rest in tiles if product.GATED and height > 1]
                fitting = [tile for tile in (*tiles, *halved) if tile[0] * (1 + product.GATED) <= 256]
                candidates = [[*tile, *tail] for tile in dict.fromkeys(fitting) for tail in tails]
                fixed = {height_key(tokens * self._chosen, experts): [height]}
                yield tokens, fixed, tile_key(product, height), candidates

    def _keep_best(self, tokens: int, fixed: Entries, key: str, candidates: list[list[int]]) -> None:
        by_rule = self._time(tokens, fixed | {key: []})
        time, best = min((self._time(tokens, fixed | {key: entry}), entry) for entry in candidates)
        print(f"{key}: by rule {by_rule:.1f}, {best} {time:.1f} us")
        self.entries[key] = best if time * LEAST_GAIN < by_rule else []

    def _time(self, tokens: int, entries: Entries) -> float:
        with tile_table.trying(self.entries | entries), contextlib.suppress(OutOfResources):
            return microseconds([partial(mix_experts, x, self._router, self._experts) for x in self._x[:, :tokens]])
        return math.inf


def measure_experts(names: list[str] | None = None) -> Entries:
    """An empty entry leaves the choice to the rule."""
    entries: Entries = {}
    for name in names or MODELS:
        print(name)
        torch.cuda.empty_cache()
        bench = Bench(*MODELS[name])
        bench.tune()
        bench.report()
        entries |= bench.entries
    return entries


def _projection(rows: int, columns: int, bits: int) -> Projection:
    return Projection(_plain(rows, columns) if bits == 16 else random_weight(rows, columns, bits))


def _plain(rows: int, columns: int) -> Tensor:
    return torch.randn(rows, columns, dtype=torch.bfloat16).mul_(columns**-0.5)


if __name__ == "__main__":
    if not torch.cuda.is_available() or not MODELS.keys() >= set(sys.argv[1:]):
        sys.exit(f"it needs a CUDA card, and knows these models: {', '.join(MODELS)}")
    with torch.device("cuda"):
        measured = measure_experts(sys.argv[1:])
    tile_table.write(tile_table.read().get(card.current().architecture, {}) | measured)
