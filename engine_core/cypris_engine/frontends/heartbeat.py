"""Tells every frontend how the engine is doing. Only a send shows that one has left, so this also finds those."""

import math
from collections import deque
from typing import NamedTuple

from cypris_engine.frontends.connections import Frontends
from cypris_proto.engine_messages import STATUS_SECONDS, Status, TokenRequest

SOONEST_SECONDS = 0.05
MOST_MARKS = 4096  # In one status. They are only hints.
ROLL_CALL = 256  # After so many beats a frontend is asked for an echo.
MOST_UNREAD = 4 * ROLL_CALL  # Without one it is taken to be stopped, and gets ever fewer, since they queue up here.


class Condition(NamedTuple):
    running: int = 0
    waiting: int = 0
    stalled: bool = False
    draining: bool = False


class Heartbeat:
    def __init__(self, frontends: Frontends) -> None:
        self._frontends = frontends
        self._told: Condition | None = None  # None if there is other news.
        self._told_at = -math.inf
        self._marks: deque[int] = deque(maxlen=MOST_MARKS)

    def count_submit(self, frontend: bytes, request: TokenRequest) -> None:
        """Every one that is read, whatever becomes of it."""
        if link := self._frontends.greeted.get(frontend):
            link.submits += 1
        self._marks.extend(request.marks)
        self._told = None

    def hurry(self) -> None:
        self._told = None

    def beat(self, condition: Condition, now: float) -> float:
        """If one is due. Returns the seconds until the next is, should nothing change."""
        due_at = self._told_at + (STATUS_SECONDS if condition == self._told else SOONEST_SECONDS)
        if now < due_at:
            return due_at - now
        self._told, self._told_at = condition, now
        running, waiting, stalled, draining = condition
        marks = list(dict.fromkeys(self._marks))
        self._marks.clear()
        for frontend, link in list(self._frontends.greeted.items()):
            link.beats += 1
            if link.beats <= MOST_UNREAD or link.beats.bit_count() == 1:
                self._frontends.send(frontend, Status(running, waiting, link.submits, stalled, draining, marks))
            if link.beats == ROLL_CALL:
                self._frontends.ask_for_echo(frontend)
        return STATUS_SECONDS
