"""The memory behind the core's page pool, and behind its swap space."""

import math

import numpy as np
import torch
from torch import Tensor

from cypris_kernels.mamba.state import PagedState
from cypris_kernels.paged import PagedKV
from cypris_kernels.swap import swap_pages
from cypris_proto.description import Sizes
from cypris_workers.pinning import host_block
from cypris_workers.runner.launching.transfer import to_device
from cypris_workers.runner.setup import Setup

CACHE_TYPES = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
LENT_BYTES = 2**30  # For unpacking weights.
SEGMENT_BYTES = 2**21  # torch rounds to these. A tensor in the rest of one would keep `fill_out` from freeing it.


def token_bytes(setup: Setup) -> int:
    """Of this rank's KV, in one layer group."""
    heads = setup.heads
    return setup.grouping.depth * math.prod(heads.cached) * heads.cache_bytes


def state_bytes(setup: Setup) -> int:
    """Of one request's recurrent state on this rank."""
    return len(setup.grouping.recurrent) * _layer_state_words(setup) * torch.float32.itemsize


class KVStore:
    """The n-th layers of all groups share memory: a page belongs to one group at a time."""

    def __init__(self, setup: Setup, sizes: Sizes, page_tables: Tensor) -> None:
        """It takes its memory now, before another program can, except for what it lends until it is filled out."""
        self._setup, self._sizes, self._page_tables = setup, sizes, page_tables
        self._allocate(max(0, sizes.pages - LENT_BYTES // (sizes.page_size * token_bytes(setup))))

    def allocate_swap_space(self) -> None:
        """Pinning takes long, so this may run on another thread."""
        if slots := self._sizes.host_pages:
            block = host_block(slots * self._sizes.page_size * token_bytes(self._setup), self._setup.device)
            self._swap_space = block.view(torch.int32).view(slots, len(self._words), -1)

    def fill_out(self) -> None:
        del self.memory, self.caches, self.states, self._words
        torch.cuda.empty_cache()
        self._allocate(self._sizes.pages)

    def swap(self, swaps: list[tuple[int, int, int]]) -> None:
        if swaps:
            swap_pages(self._words, self._swap_space, to_device(np.array(swaps, np.int32), self._setup.device))

    def _allocate(self, pages: int) -> None:
        setup, grouping = self._setup, self._setup.grouping
        parts, kv_heads, lanes = setup.heads.cached
        shape = (grouping.depth, parts, pages + 1, kv_heads, self._sizes.page_size, lanes)
        # A drafter that starts within a sliding window reads positions that it has not written.
        is_read_early = setup.host_groups and all(group.window for group in setup.host_groups)
        make = torch.zeros if is_read_early else torch.empty
        size = math.prod(shape)
        spare = -size % (SEGMENT_BYTES // setup.cache_dtype.itemsize) if setup.device.type == "cuda" else 0
        self.memory = memory = make(size + spare, dtype=setup.cache_dtype, device=setup.device)[:size].view(shape)
        self._words = memory.view(parts * len(memory), pages + 1, -1).view(torch.int32)
        self.caches = {
            layer: PagedKV(
                memory[depth % len(memory), 0],
                memory[depth % len(memory), -1, ..., : setup.heads.size],
                self._page_tables[group],
                setup.config.windows[layer],
                self._scales(layer),
            )
            for group, layers in enumerate(grouping.attending)
            for depth, layer in enumerate(layers)
        }
        self.states = {
            layer: PagedState(self._words.view(torch.float32), self._page_tables[-1], index * _layer_state_words(setup))
            for index, layer in enumerate(grouping.recurrent)
        }

    def _scales(self, layer: int) -> Tensor | None:
        if (scales := self._setup.cache_scales) is None:
            return None
        return scales[layer][:, list(self._setup.share.kv_heads)].contiguous().to(self._setup.device)


def _layer_state_words(setup: Setup) -> int:
    recurrence = setup.config.recurrence
    return len(setup.share.part_of(recurrence.channels)) * recurrence.channel_words if recurrence else 0
