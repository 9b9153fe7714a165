"""The end of a step for the rows that pool: from hidden states to vectors."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cypris_kernels.attention.work import Ints
from cypris_kernels.pooling import RUN_FIELDS, pool_runs
from cypris_proto.description import Buffer, Sizes
from cypris_proto.worker_messages import NewRow, Step, StepResult
from cypris_workers.pooling.head import HEAD
from cypris_workers.pooling.recipe import Mode
from cypris_workers.runner.interfaces import Ending
from cypris_workers.runner.launching.buckets import step_buckets
from cypris_workers.runner.launching.graphs import Graphs, Job
from cypris_workers.runner.launching.transfer import download, upload
from cypris_workers.runner.network import Network
from cypris_workers.runner.setup import Setup
from cypris_workers.runner.state.request_rows import Rows
from cypris_workers.runner.state.tables import ALIGNMENT

Floats = NDArray[np.float64]

POOLING_LAUNCHES = 24  # In each of its graphs, which are no more than those of the forward pass.


class PoolShape(NamedTuple):
    tokens: int  # Whose states are read.
    lines: int  # Rows that have some of them, or that end.


@dataclass(frozen=True)
class PendingVectors:
    entries: list[int]
    lines: list[int]  # For each, in `vectors`.
    vectors: Tensor

    def add_to(self, result: StepResult) -> None:
        vectors = self.vectors.numpy()
        result.vectors = {entry: vectors[line].tobytes() for entry, line in zip(self.entries, self.lines, strict=True)}


def pooler_bytes(setup: Setup) -> tuple[Buffer, Buffer]:
    """What it keeps, and its scratch. The last block takes no more than those of the forward pass."""
    assert setup.recipe
    widths = setup.recipe.widths(setup.config.hidden)
    kept = Buffer(per_step_token=4, fixed=4 * widths[0], per_row=4 * widths[0], per_sampling_row=4 * widths[-1])
    return kept, Buffer(per_sampling_row=4 * 4 * max(widths))


class Pooler(Ending):
    """Each row has a running total for each mode. Only the tokens that are read go through the last block."""

    def __init__(self, network: Network, setup: Setup, sizes: Sizes, rows: Rows, graphs: Graphs) -> None:
        assert setup.recipe
        recipe, device, width = setup.recipe, setup.device, setup.config.hidden
        self._model, self._head, self._recipe = network.model, network.model.get_submodule(HEAD), recipe
        self._rows, self._hidden, self._graphs, self._reports = rows, network.hidden, graphs, setup.reports
        buckets = step_buckets(sizes.step_tokens, sizes.lines)
        self._buckets = buckets.singles if recipe.reads_one_token else buckets.runs
        self._spans = np.zeros((rows.count, 2), np.int32)  # By row: the positions that are read. Empty if none are.
        self._totals = [torch.zeros(rows.count, width, dtype=torch.float32, device=device) for _ in recipe.modes]
        self._vectors = torch.zeros(sizes.lines, recipe.widths(width)[-1], dtype=torch.float32, device=device)

        # One copy takes the runs of each mode, and then the indices of the tokens that are read.
        shape = len(recipe.modes), -(-sizes.lines // ALIGNMENT) * ALIGNMENT, RUN_FIELDS
        self._host = np.zeros((words := int(np.prod(shape))) + sizes.step_tokens, np.int32)
        self._device = torch.zeros(len(self._host), dtype=torch.int32, device=device)
        self._host_runs, self._host_tokens = self._host[:words].reshape(shape), self._host[words:]
        self._runs, self._tokens = self._device[:words].view(shape), self._device[words:]

    def every_shape(self) -> list[Job]:
        return [(self._pool, self._padded(size)) for size in reversed(self._buckets.sizes)]

    def add(self, new_rows: list[NewRow]) -> None:
        for new in new_rows:
            self._spans[new.row] = self._span_of(new.pool.first, new.prompt_len) if new.pool else (0, 0)

    def finish(self, step: Step, adapted: bool) -> PendingVectors | None:
        rows, counts = np.array([step.rows, step.counts], np.int32)
        (firsts, lengths), ends = self._spans[rows].T, self._rows.length_bounds[rows]
        if not len(entries := np.flatnonzero((lengths > 0) & (ends > firsts))):
            return None
        columns = rows, firsts, lengths, np.maximum(firsts, ends - counts), ends, counts.cumsum() - ends
        tokens = self._plan(*(column[entries] for column in columns))
        upload(self._host, self._device)
        shape = self._padded(tokens) if self._device.is_cuda else PoolShape(tokens, len(entries))
        self._graphs.run(self._pool, shape)
        ended = np.flatnonzero((ends == lengths)[entries])
        if not self._reports or not len(ended):
            return None
        return PendingVectors(entries[ended].tolist(), ended.tolist(), download(self._vectors[: len(entries)]))

    def _span_of(self, first: int, length: int) -> tuple[int, int]:
        return length - 1 if self._recipe.modes == ("lasttoken",) else first, length

    def _plan(self, rows: Ints, firsts: Ints, lengths: Ints, starts: Ints, ends: Ints, shifts: Ints) -> int:
        """The step has the positions from `starts` to `ends`, which `shifts` turn into its tokens. Returns how many."""
        counts = np.ones_like(rows) if self._recipe.reads_one_token else ends - starts
        places, total = counts.cumsum() - counts, int(counts.sum())
        self._host[:] = 0
        self._host_tokens[:total] = np.arange(total) + (starts + shifts - places).repeat(counts)
        for mode, runs in zip(self._recipe.modes, self._host_runs[:, : len(rows)], strict=True):
            first = lengths - 1 if mode == "lasttoken" else firsts
            start, end = np.maximum(starts, first), np.minimum(ends, first + 1 if mode == "cls" else lengths)
            runs[:, :4] = np.array([rows, places + start - starts, np.maximum(end - start, 0), start > first]).T
            weights = runs[:, 4:].view(np.float32)
            weights[:, 0], weights[:, 1] = _weights(mode, first.astype(float), lengths.astype(float), start)
        return total

    def _padded(self, tokens: int) -> PoolShape:
        return PoolShape(size := self._buckets.fit(tokens), min(size, len(self._vectors)))

    def _pool(self, shape: PoolShape) -> None:
        """A graph can hold this."""
        states = self._model.states(self._hidden.index_select(0, self._tokens[: shape.tokens]))
        for mode, totals, runs in zip(self._recipe.modes, self._totals, self._runs, strict=True):
            pool_runs(totals, states, runs[: shape.lines], mode == "max")
        rows = self._runs[0, : shape.lines, 0].long()
        self._vectors[: shape.lines] = self._head.forward(torch.cat([totals[rows] for totals in self._totals], dim=1))


def _weights(mode: Mode, firsts: Floats, lengths: Floats, starts: Ints) -> tuple[Floats | float, Floats | float]:
    """That of the position in `starts`, and how much more each next one weighs."""
    if mode == "weightedmean":
        total = (lengths * (lengths + 1) - firsts * (firsts + 1)) / 2
        return (starts + 1) / total, 1 / total
    return (lengths - firsts) ** {"mean": -1, "mean_sqrt_len_tokens": -0.5}.get(mode, 0), 0
