"""Decides when a core that was told to finish its requests may stop."""

import contextlib
import math
import socket

QUIET_SECONDS = 0.5  # A series or a batch submits its next request once the last has ended.
RETURN_SECONDS = 5.0  # For frontends to submit again what a restart has dropped.


class Drain:
    def __init__(self) -> None:
        self.has_begun = False
        self._not_before = -math.inf
        self._reader, self._writer = socket.socketpair()
        self.source = self._reader.fileno()  # It is readable from `begin` until the next `seconds_left`.
        self._reader.setblocking(False)

    def begin(self, now: float) -> None:
        """For a signal's handler."""
        self.has_begun = True
        self._wait_until(now + QUIET_SECONDS)
        self._writer.send(b"!")

    def expect_requests(self, now: float) -> None:
        self._wait_until(now + RETURN_SECONDS)

    def seconds_left(self, is_busy: bool, now: float) -> float:
        if not self.has_begun:
            return math.inf
        with contextlib.suppress(BlockingIOError):
            self._reader.recv(64)
        if is_busy:
            self._wait_until(now + QUIET_SECONDS)
        return max(0.0, self._not_before - now)

    def close(self) -> None:
        self._reader.close()
        self._writer.close()

    def _wait_until(self, moment: float) -> None:
        self._not_before = max(self._not_before, moment)
