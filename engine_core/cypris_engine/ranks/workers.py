"""All ranks as one: every rank gets every order and answers it, and the first fault among them ends them all."""

import math
import time
from collections.abc import Container, Iterator, Sequence
from typing import NoReturn, TypeVar

from msgspec.structs import replace

from cypris_engine.ranks.node import Node, Source, WorkerError, poll
from cypris_engine.ranks.stalls import Patience, RankState, blame
from cypris_proto.config import ParallelConfig
from cypris_proto.worker_messages import (
    AdapterRead,
    Answer,
    Failed,
    Inspect,
    Noted,
    Opened,
    Prepared,
    Report,
    Step,
    StepResult,
    ToWorker,
    Vitals,
    Whereabouts,
    most_unanswered,
)

AnswerT = TypeVar("AnswerT", bound=Answer)

INQUEST_SECONDS = 3.0  # For the ranks to say where they are, or for the one at fault to speak up.
LONGEST_POLL_SECONDS = 3600.0


class Workers:
    def __init__(self, parallel: ParallelConfig, nodes: Sequence[Node]) -> None:
        self._parallel, self._nodes = parallel, nodes
        self._ranks = [
            RankState(f"rank {rank}" + (f" on {node.name}" if node.name else ""))
            for node in nodes
            for rank in node.ranks
        ]
        self._most_unanswered = most_unanswered(parallel)
        self._unanswered = 1  # Of the rank that is furthest behind.
        self._patience = Patience(parallel.rank_timeout if parallel.ranks > 1 else math.inf)
        self._patience.renew()
        self._doing: str | None = None  # The phase of the start, until the first step.
        self._may_be_slow = parallel.ranks == 1  # And on a CPU. Several may spin while they wait for one another.

    @property
    def is_stalled(self) -> bool:
        return self._unanswered > 0 and self._patience.wears_thin

    def set_deadline(self) -> None:
        """Until then a lone rank has none."""
        self._patience = Patience(self._parallel.rank_timeout)
        self._patience.renew()

    def sources(self) -> list[Source]:
        return [source for node in self._nodes for source in node.sources()]

    def has_room(self) -> bool:
        """Within this limit no queue is ever full, so a stalled rank cannot block the core."""
        return self._unanswered < self._most_unanswered

    def seconds_to_look(self) -> float:
        """The longest that the caller may poll before it calls `results` again."""
        return min(self._patience.seconds_to_look() if self._unanswered else math.inf, LONGEST_POLL_SECONDS)

    def send(self, order: ToWorker) -> None:
        for node in self._nodes:
            node.send(order)
        if not self._unanswered:
            self._patience.renew()
        self._unanswered += 1
        for rank in self._ranks:
            rank.unanswered += 1
        if isinstance(order, Step):
            self._doing = None

    def gather(self, kind: type[AnswerT], doing: str) -> list[AnswerT]:
        """Wait until every rank has finished a phase of the start."""
        self._doing, answers = doing, {}
        while self._unanswered:
            for rank, answer in self._answers(poll(self.sources(), self.seconds_to_look())):
                assert isinstance(answer, kind)
                answers[rank] = answer
                self._may_be_slow &= not (isinstance(answer, Opened) and answer.card)
        return [answers[rank] for rank in sorted(answers)]

    def results(self, ready: Container[Source]) -> Iterator[StepResult | Prepared | AdapterRead]:
        """The sampling rank's, and every rank's word on an adapter, given the sources that are readable."""
        for rank, answer in self._answers(ready):
            if isinstance(answer, AdapterRead):
                is_remote = answer.fault and any(node.name for node in self._nodes)  # It may see other files.
                yield replace(answer, fault=f"{self._ranks[rank].name}: {answer.fault}") if is_remote else answer
            elif rank == self._parallel.sampling_rank and not isinstance(answer, Noted):
                assert isinstance(answer, StepResult | Prepared)
                yield answer

    def _answers(self, ready: Container[Source]) -> Iterator[tuple[int, Answer | Prepared | AdapterRead]]:
        for report in self._read(ready):
            if isinstance(message := report.message, Failed):
                self._fail(report.rank, message)
            if isinstance(message, Vitals | Whereabouts):
                self._note(report)
                continue
            if not isinstance(message, Prepared | AdapterRead):
                self._ranks[report.rank].unanswered -= 1
                self._unanswered = max(rank.unanswered for rank in self._ranks)
                self._patience.renew()
            yield report.rank, message
        if self._unanswered and not self._patience.seconds_to_look():
            if not self._patience.look():
                self._find_the_stalled()
            if self._doing or self._may_be_slow:  # A start may take any time, while some rank is at work.
                self._inspect(Inspect(ask_workers=False))

    def _read(self, ready: Container[Source]) -> Iterator[Report]:
        for node in self._nodes:
            yield from node.read(ready)

    def _inspect(self, inspection: Inspect) -> None:
        for node in self._nodes:
            for report in node.inspect(inspection):
                self._note(report)

    def _note(self, report: Report) -> None:
        rank = self._ranks[report.rank]
        match report.message:
            case Vitals() as vitals:
                earlier, rank.vitals = rank.vitals, vitals
                if self._doing and rank.unanswered and not (earlier and earlier.work == vitals.work):
                    self._patience.renew()
                elif self._may_be_slow and earlier and earlier.ticks != vitals.ticks:
                    self._patience.excuse_the_last_look()
            case Whereabouts() as whereabouts:
                rank.whereabouts = whereabouts
            case Failed(bystander=False) as failure:
                self._fail(report.rank, failure)

    def _fail(self, rank: int, failure: Failed) -> NoReturn:
        if failure.bystander:
            for report in self._inquest():
                self._note(report)
        alone = len(self._ranks) == 1 and not self._nodes[0].name
        raise WorkerError(failure.reason if alone else f"{self._ranks[rank].name}: {failure.reason}")

    def _find_the_stalled(self) -> NoReturn:
        self._may_be_slow = False
        self._inspect(Inspect(ask_workers=True))
        for report in self._inquest():
            self._note(report)
            if all(rank.stopped or rank.whereabouts for rank in self._ranks):
                break
        raise WorkerError(blame(self._ranks, self._doing or "in a step", self._parallel.rank_timeout))

    def _inquest(self) -> Iterator[Report]:
        deadline = time.monotonic() + INQUEST_SECONDS
        while (seconds := deadline - time.monotonic()) > 0 and (sources := self.sources()):
            yield from self._read(poll(sources, seconds))
