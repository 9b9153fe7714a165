"""Drafts from an EAGLE-3 head. Each position's feature waits in the KV pages until the head reads it.

So features follow their tokens through the prefix cache and the swap space. They take the room of a few more layers.
"""

from dataclasses import replace

from torch import Tensor

from cypris_kernels.paged import Tokens
from cypris_kernels.paged_lines import read_lines, write_lines
from cypris_proto.config import EngineConfig, ParallelConfig
from cypris_proto.description import Buffer, DrafterDescription
from cypris_workers.layers.costs import Costs
from cypris_workers.loading.shard import Shard
from cypris_workers.parallel.peers import Peers
from cypris_workers.parallel.shares import share_of
from cypris_workers.runner.memory import Addition
from cypris_workers.speculation.eagle import HeadLoader
from cypris_workers.speculation.network_drafter import NetworkDrafter


class EagleDrafter(NetworkDrafter):
    def __init__(self, head: HeadLoader, target: Shard, longest_length: int) -> None:
        config, alone, setup = head.config, Peers(ParallelConfig(), 0), target.setup
        feature_layers = -(-config.hidden // (2 * config.kv_heads * config.head_size))
        config = replace(config, windows=config.windows * (1 + feature_layers))
        own = replace(
            setup,
            config=config,
            share=share_of(config, alone),
            peers=alone,
            cache_dtype=setup.dtype,
            cache_scales=None,
            costs=Costs(Buffer(per_step_token=4 * config.hidden * setup.dtype.itemsize)),
        )
        description = DrafterDescription("eagle3", head.weight_bytes / target.weight_bytes / 2, longest_length)
        super().__init__(description, head, head.weight_bytes, own, setup)
        self._head, self.taps = head.head, head.taps

    def needs(self, engine: EngineConfig) -> Addition:
        """The taps live through the whole pass of the model. Fusing them then takes the room of its blocks."""
        needs, target = super().needs(engine), self._target
        taps = Buffer(per_step_token=len(self.taps) * target.config.hidden * target.dtype.itemsize)
        return needs._replace(scratch=needs.scratch + taps)

    def keep(self, tapped: Tensor, tokens: Tokens) -> None:
        write_lines(self._head.fuse(tapped), *self._features(), tokens)

    def _inputs_for(self, hidden: Tensor) -> tuple[Tensor, Tokens]:
        token_ids, following = self._inputs.advance(len(hidden), earliest=1)
        read_lines(hidden, *self._features(), tokens := Tokens(following.rows, following.positions - 1))
        return token_ids, tokens

    def _logits(self, stream: Tensor, rows: Tensor, ahead: Tensor) -> Tensor:
        """The head's own feature stands in at the next position, until the model has computed that."""
        write_lines(stream, *self._features(), Tokens(rows, self._host.rows.lengths.device.gather(0, rows) + ahead))
        return super()._logits(stream, rows, ahead)

    def _features(self) -> tuple[Tensor, Tensor]:
        """Their store, and its page table."""
        assert self.kv_store
        rows, pieces = self._host.rows, self.kv_store.memory[1:].flatten(0, 1)
        return pieces.view(*pieces.shape[:2], rows.page_size, -1), rows.page_tables.device[self._group]
