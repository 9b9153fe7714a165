"""Drafters that run a network: one pass reads the tokens that it is behind with, and each further one a draft.

It reads only in steps that ask for that, so it costs nothing while its drafts do not pay.
"""

from abc import abstractmethod
from dataclasses import replace
from typing import Protocol

import numpy as np
from torch import Tensor

from cypris_kernels.paged import Tokens
from cypris_proto.config import MOST_DRAFTS, EngineConfig
from cypris_proto.description import Buffer, DrafterDescription, widest_group
from cypris_proto.worker_messages import Step
from cypris_workers.models.model import Model
from cypris_workers.runner.inputs.layout import Layout
from cypris_workers.runner.inputs.step_inputs import ForwardShape
from cypris_workers.runner.launching.buckets import PassBuckets, doubling
from cypris_workers.runner.launching.graphs import Job
from cypris_workers.runner.memory import Addition, forward_scratch
from cypris_workers.runner.network import Network
from cypris_workers.runner.setup import Setup
from cypris_workers.runner.state.kv_store import KVStore, token_bytes
from cypris_workers.sampling.logit_lines import widened
from cypris_workers.speculation.drafter import Drafter, Host

LAUNCHES_PER_LAYER = 16  # With room for packed products.
FEWEST_RUN_TOKENS = 32


class Weights(Protocol):
    def allocate(self) -> Model: ...

    def fill(self) -> None: ...

    def finish(self) -> None: ...


class NetworkDrafter(Drafter):
    def __init__(
        self, description: DrafterDescription, weights: Weights, weight_bytes: int, own: Setup, target: Setup
    ) -> None:
        """Its KV takes the page numbers of the model's widest layer group, and half of its window, if it has one."""
        self.description, self._weights, self._weight_bytes, self._target = description, weights, weight_bytes, target
        groups, self._config = target.grouping.groups, own.config
        self._group = widest_group(groups)
        limit = -(-(groups[self._group].window or 0) // 2)
        windows = [min(filter(None, (window, limit)), default=None) for window in own.config.windows]
        self._setup = replace(own, config=replace(own.config, windows=windows), host_groups=groups)

    def needs(self, engine: EngineConfig) -> Addition:
        config, graphs = self._config, 4 * engine.step_tokens("cuda").bit_length()
        stream = Buffer(per_step_token=config.hidden * self._setup.dtype.itemsize, per_position=config.angle_bytes)
        return Addition(
            "drafter",
            kept=Buffer(self._weight_bytes) + stream,
            scratch=forward_scratch(self._setup).beyond(forward_scratch(self._target)),
            per_cached_token=token_bytes(self._setup),
            launches=graphs * (LAUNCHES_PER_LAYER * len(config.windows) + self._setup.costs.launches),
        )

    def allocate(self, host: Host) -> list[KVStore]:
        sizes, self._host = host.sizes, host
        buckets = PassBuckets(doubling(sizes.step_tokens, FEWEST_RUN_TOKENS), doubling(sizes.lines))
        length = min(sizes.max_model_len, self.description.longest_length)
        self._network = Network(self._weights.allocate(), self._setup, sizes, host.rows, host.block, buckets, length)
        self._guess_buckets = doubling(max(1, min(sizes.rows, sizes.lines // 2)))
        return [self._network.kv_store]

    def fill(self) -> None:
        self._weights.fill()

    def finish(self) -> None:
        self._weights.finish()

    def every_shape(self) -> list[Job]:
        guesses: list[Job] = [(self._guess, lines) for lines in self._guess_buckets.sizes]
        return guesses + [(self._forward, shape) for shape in self._network.every_shape()]

    def _draft(self, step: Step) -> None:
        if not step.catch_up:
            return
        rows, behind, counts = np.array(step.catch_up, np.int32).T
        wanted = dict(zip(step.rows, step.drafts, strict=False))
        drafts = np.array([wanted.get(row, 0) for row, _, _ in step.catch_up], np.int32)
        known = self._host.rows.length_bounds[rows] - drafts - self.description.first_token
        are_few = bool(counts.max() <= MOST_DRAFTS + 1 and counts.sum() <= self._host.sizes.lines)
        lengths = np.maximum(known - behind, 0) + counts
        self._run(Layout(rows, counts, lengths, drafts > 0, firsts=1 - behind, as_singles=are_few))
        for ahead in range(1, drafts.max()):
            more = drafts > ahead
            ones = np.ones_like(rows[more])
            self._run(Layout(rows[more], ones, known[more] + ahead, ones > 0, firsts=ahead * ones, ahead=ahead))

    @abstractmethod
    def _inputs_for(self, count: int) -> tuple[Tensor, Tokens]:
        """The ids and places of a pass's tokens. It may fill their lines of the network's `hidden`."""

    def _run(self, layout: Layout) -> None:
        network, graphs = self._network, self._host.graphs
        graphs.run(self._forward, network.padded(network.inputs.upload(layout)))
        if lines := int(layout.samples.sum()):
            graphs.run(self._guess, self._guess_buckets.pad(lines, self._setup.device))

    def _forward(self, shape: ForwardShape) -> None:
        self._network.forward(self._network.batch(shape, *self._inputs_for(shape.tokens)))

    def _guess(self, lines: int) -> None:
        rows, last_tokens, ahead = self._network.inputs.samples(lines)
        logits = self._logits(self._network.hidden[last_tokens], rows, ahead)[:, : self._target.config.vocab_size]
        self._host.outputs.guess(widened(logits, self._host.vocabulary), rows, ahead)

    def _logits(self, stream: Tensor, rows: Tensor, ahead: Tensor) -> Tensor:
        return self._network.model.logits(stream)
