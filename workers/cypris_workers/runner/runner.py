"""Queues a step on the device and returns at once, with a handle on its result."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import torch

from cypris_proto.description import Sizes
from cypris_proto.worker_messages import Prepare, Prepared, Step, StepResult
from cypris_workers.grammars.pool import MatcherPool
from cypris_workers.runner.inputs.step_inputs import ForwardShape
from cypris_workers.runner.interfaces import Adapters, Annotations, Drafting, Ending, Pending
from cypris_workers.runner.launching.graphs import Graphs, Job
from cypris_workers.runner.network import Network
from cypris_workers.runner.pipeline import Pipeline
from cypris_workers.runner.setup import Setup
from cypris_workers.runner.state.kv_store import KVStore
from cypris_workers.runner.state.request_rows import Rows


class PendingResult(NamedTuple):
    rows: int  # That it answers for.
    parts: tuple[Pending | None, ...]
    done: torch.cuda.Event | None

    def wait(self) -> StepResult:
        if self.done:
            self.done.synchronize()
        result = StepResult([[] for _ in range(self.rows)])
        for part in filter(None, self.parts):
            part.add_to(result)
        return result


@dataclass(frozen=True, kw_only=True)
class Runner:
    setup: Setup
    sizes: Sizes
    rows: Rows
    network: Network
    kv_stores: list[KVStore]  # The model's, and perhaps its drafter's.
    graphs: Graphs
    pipeline: Pipeline
    adapters: Adapters
    drafting: Drafting
    annotations: Annotations
    pooling: Ending
    sampling: Ending
    matchers: MatcherPool | None  # Grammars', on the sampling rank.

    @torch.inference_mode()
    def run(self, step: Step) -> PendingResult:
        """The device does the work in this order. Writes to the rows' tables wait for the next pass's inputs."""
        for store in self.kv_stores:
            store.swap(step.swaps)
        layout = self.rows.apply(step)
        self.pipeline.collect_tokens(step)
        self.sampling.add(step.new_rows)
        self.pooling.add(step.new_rows)
        adapted = self.adapters.take_in(step)
        self.drafting.take_in(step)
        self.annotations.take_in(step, layout)
        shape = self.network.inputs.upload(layout)

        self.pipeline.receive(step, self.network.hidden, shape.tokens)
        self.graphs.run(self._forward, self.network.padded(shape, adapted))
        self.pipeline.send_on(step, self.network.hidden, shape.tokens)

        parts = self.pooling.finish(step, adapted), self.sampling.finish(step, adapted)
        return PendingResult(len(step.rows) * self.setup.reports, parts, self._when_done(step))

    def prepare(self, order: Prepare, report: Callable[[Prepared], None]) -> None:
        """Compiles grammars beside the steps."""
        if self.matchers:
            self.matchers.prepare(order, report)

    def every_shape(self) -> list[Job]:
        """All that a step may ask `graphs` to run. Sampling comes first, since it takes the longest to compile."""
        shapes = [shape._replace(adapted=mode) for shape in self.network.every_shape() for mode in self.adapters.modes]
        forward: list[Job] = [(self._forward, shape) for shape in shapes]
        return self.sampling.every_shape() + forward + self.drafting.every_shape() + self.pooling.every_shape()

    def _forward(self, shape: ForwardShape) -> None:
        """A graph holds this."""
        token_ids, tokens = self.network.inputs.advance(shape.tokens)
        batch = self.annotations.applied_to(self.network.batch(shape, token_ids, tokens))
        with (
            self.drafting.tapping(batch) as batch,
            self.adapters.applied(tokens.rows, tokens.positions) if shape.adapted else nullcontext(),
        ):
            self.network.forward(batch)

    def _when_done(self, step: Step) -> torch.cuda.Event | None:
        if self.setup.device.type != "cuda":
            return None
        done = torch.cuda.Event(blocking=not step.new_rows)  # Waking from sleep would cost a first token 0.4 ms.
        done.record()
        return done
