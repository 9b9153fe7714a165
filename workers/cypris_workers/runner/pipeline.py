"""What stages exchange: hidden states go on to the next, and sampled tokens back from the last to the first."""

import threading
from collections.abc import Callable
from itertools import compress
from typing import NamedTuple

import torch
from torch import Tensor

from cypris_kernels.attention.work import Ints
from cypris_proto.worker_messages import Step
from cypris_workers.parallel.peers import Peers
from cypris_workers.runner.state.request_rows import Rows


class _Awaited(NamedTuple):
    wait: Callable[[], None]
    tokens: Ints  # All of one step's.
    line: int
    position: int


class Pipeline:
    """The first stage waits only for the tokens that its next step needs, so steps of other rows follow at once.

    With a single stage, nothing here does anything.
    """

    def __init__(self, peers: Peers, rows: Rows) -> None:
        self._peers, self._rows = peers, rows
        self._awaited: dict[int, _Awaited] = {}  # On the first stage, by row.
        self._feeding: dict[int, threading.Event] = {}  # On the last, by row: set once the first has its token.

    def collect_tokens(self, step: Step) -> None:
        """Queue the writes of the sampled tokens that the step reads."""
        if not self._awaited:
            return
        for new in step.new_rows:
            self._awaited.pop(new.row, None)
        due = {row: self._awaited.pop(row) for row in step.rows if row in self._awaited}
        for wait in {awaited.wait for awaited in due.values()}:
            wait()
        if due:
            table = self._rows.tokens
            places = [row * table.shape[1] + awaited.position for row, awaited in due.items()]
            table.scatter(places, [max(0, awaited.tokens[awaited.line]) for awaited in due.values()])

    def receive(self, step: Step, hidden: Tensor, tokens: int) -> None:
        if not self._peers.is_first:
            self.await_feeding(step)
            self._peers.receive(hidden[:tokens])

    def send_on(self, step: Step, hidden: Tensor, tokens: int) -> None:
        if not self._peers.is_last:
            self._peers.send_on(hidden[:tokens])
            if self._peers.is_first:
                self._expect_tokens(step)

    def feeder(self, step: Step, picked: Tensor) -> Callable[[], None] | None:
        """For the sampling rank to call once the step's tokens are on the host. It sends them to the first stage."""
        if self._peers.is_first:
            return None
        fed = threading.Event()
        self._feeding |= dict.fromkeys(compress(step.rows, step.samples), fed)

        def feed() -> None:
            if len(picked):
                self._peers.feed_back(picked)()
            fed.set()

        return feed

    def await_feeding(self, step: Step) -> None:
        """Before a receive is queued. NCCL's spins on the card, and could hold up the feeding that it waits for."""
        for row in self._feeding.keys() & step.rows:
            self._feeding.pop(row).wait()

    def _expect_tokens(self, step: Step) -> None:
        if sampling := list(compress(step.rows, step.samples)):
            wait = self._peers.feed_back(tokens := torch.empty(len(sampling), dtype=torch.int32))
            for line, row in enumerate(sampling):
                self._awaited[row] = _Awaited(wait, tokens.numpy(), line, int(self._rows.length_bounds[row]))
