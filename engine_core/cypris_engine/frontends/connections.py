"""The core's side of the ZMQ link: typed messages from and to any number of frontends."""

import itertools
import logging
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
import zmq

from cypris_proto.engine_messages import AdminDone, Cause, Echo, Goodbye, ToEngine, ToFrontend
from cypris_proto.errors import StartupError

SECONDS_PER_TURN = 0.004  # A flood of messages must not keep the next step from being planned.
ECHO_SECONDS = 5.0  # A frontend that hangs holds up the reply to a change for so long.

log = logging.getLogger(__name__)


class Asker(NamedTuple):
    """Who waits to hear how a change has ended."""

    frontend: bytes
    id: int


class ChangeError(Exception):
    """Why an operator's change was not made."""

    def __init__(self, fault: str, cause: Cause = "request") -> None:
        super().__init__(fault)
        self.cause = cause


@dataclass
class Link:
    """What the heartbeat counts for one frontend."""

    submits: int = 0
    beats: int = 0  # Since its last echo.


class _Unconfirmed(NamedTuple):
    asker: Asker
    deadline: float
    silent: set[bytes]


class Frontends:
    def __init__(self, router: zmq.Socket[bytes]) -> None:
        self.socket = router
        self.greeted: dict[bytes, Link] = {}
        self.fenced: dict[bytes, int] = {}  # Until they send the echo with this number.
        self.departed: set[bytes] = set()  # Until their requests are dropped.
        self._unconfirmed: dict[int, _Unconfirmed] = {}  # By their echo's number, oldest first.
        self._numbers = itertools.count()
        self._encode = msgspec.msgpack.Encoder().encode
        self._decoder: msgspec.msgpack.Decoder[ToEngine] = msgspec.msgpack.Decoder(ToEngine)

    def receive(self) -> Iterator[tuple[bytes, ToEngine]]:
        """The messages that have arrived, each with its sender. Never blocks."""
        deadline = time.monotonic() + SECONDS_PER_TURN
        while time.monotonic() < deadline:
            try:
                frontend = self.socket.recv(zmq.NOBLOCK)
            except zmq.Again:
                return
            while (frame := self.socket.recv(copy=False)).more:  # An image's arrays remain views of the frame.
                pass
            try:
                message = self._decoder.decode(frame.buffer)
            except (msgspec.DecodeError, UnicodeError, RecursionError, StartupError) as error:
                log.warning("A frontend sent a malformed message: %s", error)
                self.send(frontend, Goodbye(f"the engine could not read a message: {error}"))
                continue
            yield frontend, message

    def greet(self, frontend: bytes, greeting: ToFrontend) -> None:
        self.greeted[frontend] = Link()
        self.fenced.pop(frontend, None)
        self.send(frontend, greeting)

    def ask_for_echo(self, frontend: bytes) -> None:
        self.send(frontend, Echo(next(self._numbers)))

    def fence(self) -> None:
        """What each sends until it has applied all that it was sent so far is meant for workers that are gone."""
        self.fenced = dict.fromkeys(self.greeted, number := next(self._numbers))
        self.broadcast(Echo(number))

    def say_goodbye(self, reason: str) -> None:
        # This ends a message that a signal has cut short after its address. Otherwise ZMQ drops it.
        self.socket.send(self._encode(Goodbye(reason)))
        self.broadcast(Goodbye(reason))

    def broadcast(self, message: ToFrontend) -> None:
        for frontend in list(self.greeted):
            self.send(frontend, message)

    def conclude(self, asker: Asker, error: ChangeError | None = None) -> None:
        """Success is reported once every frontend serves the change, since the next request may reach any."""
        if error:
            self.send(asker.frontend, AdminDone(asker.id, str(error), error.cause))
            return
        number = next(self._numbers)
        self._unconfirmed[number] = _Unconfirmed(asker, time.monotonic() + ECHO_SECONDS, set(self.greeted))
        self.broadcast(Echo(number))

    def take_echo(self, frontend: bytes, echo: Echo) -> None:
        if link := self.greeted.get(frontend):
            link.beats = 0
        if self.fenced.get(frontend) == echo.number:
            del self.fenced[frontend]
        if change := self._unconfirmed.get(echo.number):
            change.silent.discard(frontend)

    def report_changes(self) -> float:
        """Those that are confirmed or overdue. Returns the seconds until the next is due."""
        while self._unconfirmed:
            number, (asker, deadline, silent) = next(iter(self._unconfirmed.items()))
            if not silent.isdisjoint(self.greeted) and (seconds := deadline - time.monotonic()) > 0:
                return seconds
            del self._unconfirmed[number]
            self.send(asker.frontend, AdminDone(asker.id))
        return math.inf

    def send(self, frontend: bytes, message: ToFrontend) -> None:
        try:
            self.socket.send(frontend, zmq.SNDMORE)
        except zmq.ZMQError as error:
            if error.errno != zmq.EHOSTUNREACH:
                raise
            self.greeted.pop(frontend, None)
            self.fenced.pop(frontend, None)
            self.departed.add(frontend)
        else:
            self.socket.send(self._encode(message))
