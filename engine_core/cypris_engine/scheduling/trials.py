"""Runs requests that may have caused crashes one at a time and alone, so that the next crash has only one suspect."""

from collections.abc import Callable

from cypris_engine.request import Request
from cypris_engine.scheduling.scheduler import Scheduler
from cypris_proto.worker_messages import Step

RECESS_STEPS = 8  # For all other requests, between two trials.


class Trials:
    """It stands before the scheduler, which has a suspect only from its trial on."""

    def __init__(self, scheduler: Scheduler, announce: Callable[[Request], None]) -> None:
        self._scheduler, self._announce = scheduler, announce
        self._suspects: dict[Request, None] = {}  # An ordered set, oldest first.
        self._accused: Request | None = None
        self._recess = 0  # Steps that the others still get before the next trial.

    @property
    def in_session(self) -> bool:
        """Whether the workers are running a trial's steps."""
        return self._accused is not None and self._scheduler.steps_under_way > 0

    def add(self, request: Request) -> None:
        if request.cleared_at > len(request.tokens):
            self._suspects[request] = None
        else:
            self._scheduler.add(request)

    def remove(self, request: Request) -> None:
        if request in self._suspects:
            del self._suspects[request]
        else:
            self._scheduler.remove(request)

    def schedule(self) -> Step | None:
        if accused := self._accused:
            if not accused.finished and len(accused.tokens) + accused.in_flight < accused.cleared_at:
                return self._schedule_alone(accused)
            if self.in_session:
                return None
            self._accused, self._recess = None, RECESS_STEPS if self._suspects else 0
        if not self._suspects:
            return self._scheduler.schedule()
        if self._recess and (step := self._scheduler.schedule()):
            self._recess -= 1
            return step
        return None if self._scheduler.steps_under_way else self._open(next(iter(self._suspects)))

    def _open(self, accused: Request) -> Step | None:
        del self._suspects[accused]
        self._accused = accused
        self._scheduler.add(accused)
        self._announce(accused)
        return self._schedule_alone(accused)

    def _schedule_alone(self, accused: Request) -> Step | None:
        """The others keep their rows, pages and adapters' slots, unless it cannot go on without them."""
        scheduler = self._scheduler
        while not (step := scheduler.schedule(only=accused)) and not self.in_session:
            youngest = next((each for each in reversed(scheduler.running) if each is not accused), None)
            if not youngest:
                break
            scheduler.preempt(youngest)
        return step
