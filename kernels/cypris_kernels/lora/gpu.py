"""Runs an adapter's two products around the base model's."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from cypris_kernels.lora.down import LEAST_SPAN, go_down, new_low
from cypris_kernels.lora.slots import Selection, Site
from cypris_kernels.lora.up import go_up


def add_low_rank_triton(
    product: Callable[[], Tensor], x: Tensor, site: Site, selection: Selection, gated: bool
) -> Tensor:
    """In a graph, the first product runs beside the base model's. Outside, a second stream costs the host too much."""
    slots, tiles = selection.slots, selection.tiles
    assert tiles and x.is_contiguous()
    low = new_low(x, site, slots, tiles)  # It belongs to this stream, and outlives the other's work.
    if x.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        beside, main = _side_stream(), torch.cuda.current_stream()
        beside.wait_stream(main)
        out = product()  # Captured in the other order, a layer takes 5 us longer on an H200.
        with torch.cuda.stream(beside):
            go_down(low, x, site, slots, tiles)
        main.wait_stream(beside)
    else:
        go_down(low, x, site, slots, tiles)
        out = product()
    return go_up(out, low.sums, site, slots, tiles, gated)


def line_bytes(site: Site, most_rank: int) -> int:
    """Of scratch, for each place in the tiles."""
    return 4 * len(site.outputs) * most_rank * (1 + math.ceil(site.inputs / LEAST_SPAN))


@functools.cache
def _side_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream(priority=-1)
