"""A model, with all that its passes read and write. The served one is such a network, and so are some drafters."""

import torch
from torch import Tensor

from cypris_kernels.paged import Tokens
from cypris_proto.description import Sizes
from cypris_workers.layers.batch import Batch
from cypris_workers.models.model import Model
from cypris_workers.runner.inputs.step_inputs import ForwardShape, StepInputs
from cypris_workers.runner.launching.buckets import PassBuckets
from cypris_workers.runner.setup import Setup
from cypris_workers.runner.state.kv_store import KVStore
from cypris_workers.runner.state.request_rows import Rows
from cypris_workers.runner.state.tables import Block


class Network:
    def __init__(
        self, model: Model, setup: Setup, sizes: Sizes, rows: Rows, block: Block, buckets: PassBuckets, length: int
    ) -> None:
        """It computes positions below `length`."""
        config, device = setup.config, setup.device
        model.prepare(length, device, setup.dtype)
        self.model, self._buckets, self._device = model, buckets, device
        self._angles = config.angle_tables(length, device)
        self.inputs = StepInputs(sizes, setup.heads, setup.grouping, rows, block)
        # The residual stream of a pass's tokens.
        self.hidden = torch.zeros(sizes.step_tokens, config.hidden, dtype=setup.dtype, device=device)
        self.kv_store = KVStore(setup, sizes, rows.page_tables.device)

    def every_shape(self) -> list[ForwardShape]:
        return [
            ForwardShape(size, has_runs, has_prefixes)
            for has_runs, buckets in ((True, self._buckets.runs), (False, self._buckets.singles))
            for size in reversed(buckets.sizes)
            for has_prefixes in sorted({False, self.inputs.shares_prefixes})
        ]

    def padded(self, shape: ForwardShape, adapted: bool = False) -> ForwardShape:
        buckets = self._buckets.runs if shape.has_runs else self._buckets.singles
        return ForwardShape(buckets.pad(shape.tokens, self._device), shape.has_runs, shape.has_prefixes, adapted)

    def batch(self, shape: ForwardShape, token_ids: Tensor, tokens: Tokens) -> Batch:
        work, runs, store = self.inputs.work(shape), self.inputs.runs(shape), self.kv_store
        return Batch(token_ids, tokens, work, store.caches, self._angles, store.states, runs)

    def forward(self, batch: Batch) -> None:
        self.model.forward(batch, self.hidden[: len(batch.token_ids)])
