"""Which decoding requests run in which step, when a step passes through several stages.

Any choice is correct. But a request's next token exists only once the step that samples it has left the last stage,
and a step that needs it sooner holds up the first. So the requests take turns, in as many groups as there are stages.

Time is counted in ticks, of one step in one stage.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import compress
from operator import attrgetter

from cypris_engine.request import Request
from cypris_engine.scheduling.batch import Batch


class OneStage:
    """Every request can run in every step."""

    def turns(self, decoding: list[Request], batch: Batch, *, wait: bool = False) -> Iterable[Request]:
        """The requests to offer a token to, while the batch collects those that take it.

        With `wait` the step has nothing else to do, and may as well wait for a token.
        """
        return () if wait else decoding

    def enter(self, batch: Batch) -> None:
        """A step was sent."""

    def leave(self) -> None:
        """The oldest step's result has come."""

    def running_alongside(self) -> int:
        """How many steps start before the oldest one has ended."""
        return 0


class Pipeline(OneStage):
    def __init__(self, stages: int) -> None:
        self._stages = stages
        self._now = 0  # When the step being built starts.
        self._starts: deque[int] = deque()  # Of the steps under way.

    def turns(self, decoding: list[Request], batch: Batch, *, wait: bool = False) -> Iterator[Request]:
        for request in sorted(decoding, key=attrgetter("ready_at")):
            if wait and not batch.requests:
                self._now = max(self._now, request.ready_at)
            # The shares of `stages` ticks in a row add up to all requests. A group's surplus joins the next group.
            share = (len(decoding) + self._now % self._stages) // self._stages
            if request.ready_at > self._now or len(batch.requests) >= max(1, share):
                return
            yield request

    def enter(self, batch: Batch) -> None:
        for request in compress(batch.requests, batch.step.samples):
            request.ready_at = self._now + self._stages
        self._starts.append(self._now)
        self._now += 1

    def leave(self) -> None:
        self._starts.popleft()

    def running_alongside(self) -> int:
        return sum(0 < start - self._starts[0] < self._stages for start in self._starts)
