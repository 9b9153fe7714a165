"""All that is settled about a rank before the core chooses its sizes."""

from dataclasses import dataclass

import torch
from torch import Tensor

from cypris_kernels.attention.tiles import Heads
from cypris_proto.description import LayerGroup
from cypris_workers.layers.costs import Costs
from cypris_workers.models.config import DecoderConfig
from cypris_workers.parallel.peers import Peers
from cypris_workers.parallel.shares import Share, stage_layers
from cypris_workers.pooling.recipe import Recipe
from cypris_workers.runner.state.layer_groups import Grouping, group_layers, lodge_layers


@dataclass(frozen=True, kw_only=True)
class Setup:
    config: DecoderConfig  # Of the whole model.
    share: Share
    peers: Peers
    device: torch.device
    dtype: torch.dtype
    cache_dtype: torch.dtype
    cache_scales: Tensor | None  # [layers, 2, kv heads] of the whole model, if the cache is float8.
    graphs: bool
    costs: Costs
    extra_tokens: int = 0  # That adapters may add.
    host_groups: list[LayerGroup] | None = None  # The model's, if this is its drafter.
    recipe: Recipe | None = None  # If it pools.

    @property
    def samples(self) -> bool:
        return self.peers.is_last and self.config.generates

    @property
    def pools(self) -> bool:
        return self.peers.is_last and self.recipe is not None

    @property
    def reports(self) -> bool:
        """Whether this is the sampling rank, whose results count."""
        return self.peers.is_last and not self.peers.index

    @property
    def vocabulary(self) -> int:
        """The width of a line of logits."""
        return self.config.vocab_size + self.extra_tokens

    @property
    def grouping(self) -> Grouping:
        if self.host_groups:
            return lodge_layers(self.config.windows, self.host_groups)
        return group_layers(self.config, stage_layers(len(self.config.windows), self.peers), self.peers.stage)

    @property
    def heads(self) -> Heads:
        counts = len(self.share.heads), len(self.share.kv_heads)
        rotary = self.config.rotary_size if self.config.latent else 0
        return Heads(*counts, self.config.head_size, self.dtype.itemsize, self.cache_dtype.itemsize, rotary)
