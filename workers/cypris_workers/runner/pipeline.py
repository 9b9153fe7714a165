"""Sampled tokens on their way from a pipeline's last stage to its first, which reads them."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from cypris_kernels.attention.work import Ints
from cypris_proto.worker_messages import Step
from cypris_workers.parallel.peers import Peers
from cypris_workers.runner.state.request_rows import Rows


class _Awaited(NamedTuple):
    wait: Callable[[], None]
    tokens: Ints  # All of one step's.
    line: int
    position: int


class Feedback:
    """The first stage waits only for the tokens that its next step needs, so steps of other rows follow at once."""

    def __init__(self, peers: Peers, rows: Rows) -> None:
        self._peers, self._rows = peers, rows
        self._awaited: dict[int, _Awaited] = {}  # By row.

    def expect(self, step: Step) -> None:
        if sampling := [row for row, samples in zip(step.rows, step.samples, strict=True) if samples]:
            wait = self._peers.feed_back(tokens := torch.empty(len(sampling), dtype=torch.int32))
            for line, row in enumerate(sampling):
                self._awaited[row] = _Awaited(wait, tokens.numpy(), line, int(self._rows.length_bounds[row]))

    def collect(self, step: Step) -> None:
        """Queue the writes of the tokens that the step reads."""
        for new in step.new_rows:
            self._awaited.pop(new.row, None)
        due = {row: self._awaited.pop(row) for row in step.rows if row in self._awaited}
        for wait in {awaited.wait for awaited in due.values()}:
            wait()
        if due:
            table = self._rows.tokens
            places = [row * table.shape[1] + awaited.position for row, awaited in due.items()]
            table.scatter(places, [max(0, awaited.tokens[awaited.line]) for awaited in due.values()])
