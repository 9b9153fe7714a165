"""Sampling as the end of a step: which lines of logits it needs, and which graph computes them."""

from typing import NamedTuple

from cypris_proto.worker_messages import NewRow, Step
from cypris_workers.runner.interfaces import Ending, Pending
from cypris_workers.runner.launching.buckets import Buckets
from cypris_workers.runner.launching.graphs import Graphs, Job
from cypris_workers.runner.network import Network
from cypris_workers.sampling.logit_lines import entries_of_lines
from cypris_workers.sampling.outputs import Outputs
from cypris_workers.sampling.scores import LINES_AT_ONCE


class SampleShape(NamedTuple):
    lines: int
    chained: bool  # Whether any of them has a chain of samplers.
    adapted: bool


class SamplingPass(Ending):
    def __init__(
        self,
        outputs: Outputs,
        network: Network,
        graphs: Graphs,
        buckets: Buckets,
        adapter_modes: tuple[bool, ...],
        *,
        verifies: bool,  # Whether steps may have drafts.
    ) -> None:
        self._outputs, self._graphs, self._buckets = outputs, graphs, buckets
        self._inputs, self._hidden, self._device = network.inputs, network.hidden, network.hidden.device
        self._adapter_modes, self._verifies = adapter_modes, verifies

    def add(self, new_rows: list[NewRow]) -> None:
        if new_rows:
            self._outputs.add(new_rows)

    def finish(self, step: Step, adapted: bool) -> Pending | None:
        if entries := entries_of_lines(step):
            self._outputs.masks.fill(step, entries)
            lines = self._buckets.pad(len(entries), self._device)
            self._graphs.run(self._sample, SampleShape(lines, self._outputs.needs_chains(step), adapted))
        return self._outputs.finish(step, entries, self._hidden)

    def every_shape(self) -> list[Job]:
        """The chains' kernel comes first, since it takes the longest to compile."""
        return [
            (self._sample, SampleShape(lines, chained, adapted))
            for lines in reversed(self._buckets.sizes)
            for chained in (True, False)
            for adapted in self._adapter_modes
        ]

    def compile_outside_graphs(self) -> None:
        """The logits that score a prompt."""
        for lines in Buckets(min(LINES_AT_ONCE, len(self._hidden))).sizes:
            for adapted in self._adapter_modes:
                rows = self._inputs.samples(1)[0].repeat(lines) if adapted else None
                self._outputs.logits_of(self._hidden[:lines].clone(), rows)

    def _sample(self, shape: SampleShape) -> None:
        """A graph holds this."""
        rows, tokens, ahead = self._inputs.samples(shape.lines)
        hidden = self._hidden[tokens]
        self._outputs.sample(hidden, rows, shape.chained, ahead if self._verifies else None, shape.adapted)
