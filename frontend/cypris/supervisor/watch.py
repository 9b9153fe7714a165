"""Starts engines, frontends or both, says when they are ready, restarts those that die, and stops them in order."""

import contextlib
import logging
import math
import select
import signal
import socket
import time
from collections.abc import Callable, Iterator, Sequence

from cypris.supervisor.farewell import say_goodbye
from cypris.supervisor.orphans import Orphans
from cypris.supervisor.posts import LOOK_SECONDS, EnginePost, FrontendPost, GivenUpError, Post
from cypris_proto.engine_messages import STOPPED
from cypris_proto.process import stop_children

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
VACANT_SECONDS = 0.1

log = logging.getLogger(__name__)


class _StopRequestError(Exception):
    """The rest is to stop at once."""


def supervise(
    engines: Sequence[EnginePost],
    frontends: Sequence[FrontendPost],
    drain_seconds: float,
    announce: Callable[[str], None],
) -> int:
    """Returns the exit status: 0 when told to stop, 1 when a process is not to be started again."""
    farewell = STOPPED
    with _caught_signals() as signals:
        try:
            watch = _Watch([*engines, *frontends], signals, drain_seconds, announce)
            watch.until_told_to_drain()
            watch.drain(frontends)  # Meanwhile an engine that dies still comes back, for their requests.
            watch.drain([engine for engine in engines if engine.may_have_other_frontends])
        except _StopRequestError as request:
            log.info("%s", request)
        except GivenUpError as error:
            log.error("Stopping, because %s.", str(error).rstrip("."))
            farewell += f", because {error}"
            return 1
        finally:
            if missed := [engine for engine in engines if engine.is_expected_back]:
                stop_children([engine.child for engine in missed if engine.child])
                say_goodbye([engine.endpoint for engine in missed], farewell)
            for posts in (frontends, engines):  # In this order, so that open requests end with a proper error.
                stop_children([post.child for post in posts if post.child])
                for post in posts:
                    post.close()
    return 0


class _Watch:
    def __init__(
        self, posts: Sequence[Post], signals: socket.socket, drain_seconds: float, announce: Callable[[str], None]
    ) -> None:
        self._posts, self._signals, self._drain_seconds, self._announce = posts, signals, drain_seconds, announce
        self._orphans = Orphans()
        self._started = self._next_look = time.monotonic()
        self._deadline = math.inf  # Of the drain.
        self._has_announced = False
        for post in posts:
            post.fill()

    def until_told_to_drain(self) -> None:
        while self._deadline == math.inf:
            self._turn()
            self._announce_once_ready()

    def drain(self, posts: Sequence[Post]) -> None:
        for post in posts:
            post.drain()
        while any(post.child for post in posts):
            if time.monotonic() >= self._deadline:
                raise _StopRequestError(f"Stopping what is still open after {self._drain_seconds:g} s.")
            self._turn()

    def _turn(self) -> None:
        filled = {post.child.fileno(): post for post in self._posts if post.child}
        longest = VACANT_SECONDS if any(post.is_vacant for post in self._posts) else LOOK_SECONDS
        seconds = min(longest, min(self._next_look, self._deadline) - time.monotonic())
        readable, _, _ = select.select([self._signals.fileno(), *filled], [], [], max(0.0, seconds))
        if self._signals.fileno() in readable:  # By itself, since the children may have got the same signal.
            self._take_signals()
            return
        for descriptor in readable:
            filled[descriptor].listen()
        if time.monotonic() >= self._next_look:
            self._next_look = time.monotonic() + LOOK_SECONDS
            for post in self._posts:
                post.look()
        for post in self._posts:
            if post.is_vacant and not (post.waits_for_orphans and self._orphans.linger(self._own_pids())):
                post.fill()

    def _take_signals(self) -> None:
        for number in self._signals.recv(256):
            if number == signal.SIGCHLD:
                self._orphans.reap(self._own_pids())
            elif number == signal.SIGTERM and self._deadline == math.inf:
                log.info("Stopping once open requests have finished, in %g s at the most.", self._drain_seconds)
                self._deadline = time.monotonic() + self._drain_seconds
            else:
                raise _StopRequestError("Stopping.")

    def _own_pids(self) -> set[int]:
        return {post.child.pid for post in self._posts if post.child}

    def _announce_once_ready(self) -> None:
        reports = [post.child.report for post in self._posts if post.child and post.child.report]
        if not self._has_announced and len(reports) == len(self._posts):
            self._has_announced = True
            log.info("Start-up took %.1f s.", time.monotonic() - self._started)
            self._announce(reports[-1])


@contextlib.contextmanager
def _caught_signals() -> Iterator[socket.socket]:
    """A socket that gives each one's number. Nothing is raised, so a second Ctrl-C cannot cut the clean-up."""
    reader, writer = socket.socketpair()
    with reader, writer:
        writer.setblocking(False)
        signal.set_wakeup_fd(writer.fileno())
        for number in (*STOP_SIGNALS, signal.SIGCHLD):
            if not (number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN):  # As under nohup.
                signal.signal(number, lambda *_: None)
        try:
            yield reader
        finally:
            signal.set_wakeup_fd(-1)
