"""Drafts from an EAGLE-3 head. Each position's feature waits in the KV pages until the head reads it.

So features follow their tokens through the prefix cache and the swap space. They take the room of a few more layers.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from torch import Tensor

from cypris_kernels.paged import Tokens
from cypris_kernels.paged_lines import read_lines, write_lines
from cypris_proto.config import EngineConfig, ParallelConfig
from cypris_proto.description import Buffer, DrafterDescription
from cypris_workers.layers.batch import Batch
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
        self._head, self._taps = head.head, head.taps

    def needs(self, engine: EngineConfig) -> Addition:
        """The taps live through the whole pass of the model. Fusing them then takes the room of its blocks."""
        needs, target = super().needs(engine), self._target
        taps = Buffer(per_step_token=len(self._taps) * target.config.hidden * target.dtype.itemsize)
        return needs._replace(scratch=needs.scratch + taps)

    @contextmanager
    def tapping(self, batch: Batch) -> Iterator[Batch]:
        tapped = self._network.hidden.new_empty(len(batch.token_ids), len(self._taps), self._target.config.hidden)
        yield replace(batch, taps=tuple((layer, tapped[:, index]) for index, layer in enumerate(self._taps)))
        write_lines(self._head.fuse(tapped.flatten(1)), *self._features(), batch.tokens)

    def _inputs_for(self, count: int) -> tuple[Tensor, Tokens]:
        token_ids, following = self._network.inputs.advance(count, earliest=1)
        tokens = Tokens(following.rows, following.positions - 1)
        read_lines(self._network.hidden[:count], *self._features(), tokens)
        return token_ids, tokens

    def _logits(self, stream: Tensor, rows: Tensor, ahead: Tensor) -> Tensor:
        """The head's own feature stands in at the next position, until the model has computed that."""
        write_lines(stream, *self._features(), Tokens(rows, self._host.rows.lengths.device.gather(0, rows) + ahead))
        return super()._logits(stream, rows, ahead)

    def _features(self) -> tuple[Tensor, Tensor]:
        """Their store, and its page table."""
        rows, pieces = self._host.rows, self._network.kv_store.memory[1:].flatten(0, 1)
        return pieces.view(*pieces.shape[:2], rows.page_size, -1), rows.page_tables.device[self._group]
