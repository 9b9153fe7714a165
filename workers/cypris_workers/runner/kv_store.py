"""The memory behind the core's page pool."""

import torch
from torch import Tensor

from cypris_kernels.paged import PagedKV
from cypris_proto.description import Sizes
from cypris_workers.models.config import DecoderConfig


def group_layers(windows: list[int | None]) -> list[list[int]]:
    """Layers of one kind, in groups of at most the rarest kind's number, so that one page size serves all."""
    kinds = [[layer for layer, own in enumerate(windows) if own == window] for window in dict.fromkeys(windows)]
    size = min(map(len, kinds))
    return [layers[first : first + size] for layers in kinds for first in range(0, len(layers), size)]


def allocate_caches(config: DecoderConfig, sizes: Sizes, dtype: torch.dtype, page_tables: Tensor) -> list[PagedKV]:
    """Each layer's view. The n-th layers of all groups share memory: a page belongs to one group at a time."""
    groups = group_layers(config.windows)
    shape = (len(groups[0]), 2, sizes.pages + 1, config.kv_heads, sizes.page_size, config.head_size)
    memory = torch.empty(shape, dtype=dtype, device=page_tables.device)
    caches = {
        layer: PagedKV(memory[depth, 0], memory[depth, 1], page_tables[group], config.windows[layer])
        for group, layers in enumerate(groups)
        for depth, layer in enumerate(layers)
    }
    return [caches[layer] for layer in sorted(caches)]
