"""Finds the fastest tile for each projection of some common models."""

import contextlib
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from cypris_kernels.linear import linear_reference
from cypris_kernels.linear.streaming import streaming_linear
from cypris_kernels.linear.tiles import TOKEN_COUNTS, Product, StreamingTile, default_tile
from cypris_kernels.norm import add_norm
from cypris_kernels.tile_table import Entries
from cypris_kernels.tuning.timing import copies_of, microseconds

# Hidden size, query width, key width, MLP width and vocabulary.
MODELS = {
    "Llama 3 8B": (4096, 4096, 1024, 14336, 128256),
    "Llama 3.2 3B": (3072, 3072, 1024, 8192, 128256),
    "Llama 3.2 1B": (2048, 2048, 512, 8192, 128256),
    "Qwen2.5 7B": (3584, 3584, 512, 18944, 152064),
    "Qwen3 14B": (5120, 5120, 1024, 17408, 151936),
    "Qwen3 0.6B": (1024, 2048, 1024, 3072, 151936),
}
VECTOR_TILES = [(2, 1024, 2), (2, 2048, 4), (4, 512, 2), (4, 1024, 4), (4, 2048, 8), (8, 512, 4), (16, 512, 8)]
MATRIX_TILES = [
    *((64, 128, 4, stages, splits) for stages in (4, 6) for splits in (1, 2, 3, 4)),
    *((128, 64, 4, 5, splits) for splits in (1, 2, 4)),
    *((32, 128, 4, 4, 1), (64, 64, 4, 6, 1), (128, 128, 8, 4, 1), (256, 64, 8, 4, 1)),
]


def measure_linear() -> Entries:
    entries: Entries = {}
    for outputs, inputs, gated in projections(heads=True):
        torch.cuda.empty_cache()
        weights = torch.randn(copies_of(2 * outputs * inputs), outputs, inputs, dtype=torch.bfloat16).mul_(0.02)
        for tokens in TOKEN_COUNTS:
            product = Product(tokens, outputs, inputs, gated)
            default, times = default_tile(product), _time_candidates(product, weights)
            best = min(times, key=times.__getitem__)
            print(f"{product.key}: cuBLAS {times[None]:.1f}, default {times[default]:.1f}, best {times[best]:.1f} us")
            entries[product.key] = list(best[1:]) if best else []
    return entries


def projections(*, heads: bool) -> list[tuple[int, int, bool]]:
    """Outputs, inputs, and whether it is gated."""
    found = []
    for hidden, queries, keys, mlp, vocab in MODELS.values():
        found += [(queries + 2 * keys, hidden, False), (hidden, queries, False)]
        found += [(2 * mlp, hidden, True), (hidden, mlp, False), *[(vocab, hidden, False)] * heads]
    return list(dict.fromkeys(found))


def after_norm(x: Tensor, multiply: Callable[[], object]) -> None:
    """In a model, a product never follows another directly."""
    add_norm(x.view(-1, 16)[:1], None, x[0, :16], 1e-5)
    multiply()


def _time_candidates(product: Product, weights: Tensor) -> dict[StreamingTile | None, float]:
    x = torch.randn(product.tokens, product.inputs, dtype=weights.dtype)
    times: dict[StreamingTile | None, float] = {}
    tiles = [StreamingTile(product.tokens, *tile) for tile in (VECTOR_TILES if product.tokens == 1 else MATRIX_TILES)]
    for tile in dict.fromkeys([None, default_tile(product), *tiles]):
        multiply = partial(streaming_linear, tile=tile) if tile else linear_reference
        with contextlib.suppress(OutOfResources):
            times[tile] = microseconds(
                [partial(after_norm, x, partial(multiply, x, weight, None, product.gated)) for weight in weights]
            )
    return times
