"""A post is the place of one engine core or frontend. It is filled again when its process dies."""

import logging
import math
import signal
import socket
import time

from msgspec.structs import replace

from cypris.supervisor.addresses import remove_dead_socket
from cypris.supervisor.shares import Share
from cypris_proto.launch import EngineLaunch, FrontendLaunch, Launch
from cypris_proto.process import DRAIN_SIGNAL, STOP_SECONDS, Child
from cypris_proto.zmq_link import remove_temporary_folder

LOOK_SECONDS = 1.0
STEADY_SECONDS = 5.0  # A process that was ready for so long did not die in a loop, even if nobody asked it anything.
FEWEST_SILENT_LOOKS = 10  # A core stops beating for some seconds while it looks into a worker's death.

log = logging.getLogger(__name__)


class GivenUpError(Exception):
    """A process has ended, and no other is to follow it."""


class Post:
    waits_for_orphans = False

    def __init__(self, launch: Launch, most_restarts: int, most_silent_looks: float = math.inf) -> None:
        self.child: Child | None = None
        self._launch, self._most_restarts, self._most_silent_looks = launch, most_restarts, most_silent_looks
        self._restarts = 0  # In a row.
        self._was_ready = self._is_draining = False
        self._ready_at = math.inf  # This and the next two are of the present process.
        self._beats = self._silent_looks = 0

    @property
    def is_vacant(self) -> bool:
        return self.child is None and not self._is_draining

    def fill(self) -> None:
        self._ready_at, self._beats, self._silent_looks = math.inf, 0, 0
        self.child = self._start()

    def listen(self) -> None:
        """Once the child is readable."""
        assert self.child
        if not self.child.listen():
            self._bury(self.child)
        elif self.child.report is not None and self._ready_at == math.inf:
            if self._was_ready:
                log.info("The %s has started again.", self.child.name)
            self._was_ready, self._ready_at = True, time.monotonic()

    def look(self) -> None:
        """Silence is counted in looks, not in time, so that a pause of the whole machine kills nothing."""
        if self.child and (self.child.beats or self._was_ready):
            self._silent_looks = self._silent_looks + 1 if self.child.beats == self._beats else 0
            self._beats = self.child.beats
            if self._silent_looks >= self._most_silent_looks:
                self.child.send_signal(signal.SIGKILL)

    def drain(self) -> None:
        self._is_draining = True
        if self.child:  # One that is still starting has nothing open.
            self.child.send_signal(signal.SIGTERM if self.child.report is None else DRAIN_SIGNAL)

    def close(self) -> None:
        """Once its last process has ended."""

    def _start(self) -> Child:
        raise NotImplementedError

    def _bury(self, child: Child) -> None:
        death = child.obituary()
        self.child, self._launch = None, child.launch
        if self._silent_looks >= self._most_silent_looks:
            death = f"the {child.name} hung for {self._silent_looks * LOOK_SECONDS:.0f} s (see --rank-timeout)"
        if child.gave_up:
            raise GivenUpError(f"the {child.name} gave up: {child.last_words}")
        if self._is_draining:
            if child.report is not None and child.wait():
                log.warning("While it drained, %s.", death)
            return
        if not (self._was_ready and self._most_restarts):
            raise GivenUpError(death)
        if child.has_served or time.monotonic() - self._ready_at >= STEADY_SECONDS:
            self._restarts = 0
        if self._restarts == self._most_restarts:
            cause = f"{death}: {child.last_words}" if child.last_words else death
            raise GivenUpError(f"of a crash loop. After {self._restarts} restart(s) in a row (--max-restarts), {cause}")
        self._restarts += 1
        log.warning("Restarting (%d of %d in a row), because %s.", self._restarts, self._most_restarts, death)


class EnginePost(Post):
    waits_for_orphans = True  # A dead core's workers hold the cards until they are gone.

    def __init__(self, name: str, launch: EngineLaunch, share: Share) -> None:
        looks = max(FEWEST_SILENT_LOOKS, launch.parallel.rank_timeout / LOOK_SECONDS)
        super().__init__(launch, launch.most_restarts, looks)
        self._name, self._share, self.endpoint = name, share, launch.endpoint
        self.may_have_other_frontends = not launch.endpoint.temporary
        self._died_unannounced = False

    @property
    def is_expected_back(self) -> bool:
        """By its frontends: a core has died without a goodbye, and no other has served since."""
        return self._died_unannounced and not (self.child and self.child.report is not None)

    def close(self) -> None:
        remove_dead_socket(self.endpoint)
        remove_temporary_folder(self.endpoint)

    def _start(self) -> Child:
        return Child(
            self._name, "cypris_engine", self._launch, variables=self._share.variables, cores=self._share.cores
        )

    def _bury(self, child: Child) -> None:
        self._died_unannounced = self._was_ready and not child.gave_up and child.wait(STOP_SECONDS) != 0
        try:
            super()._bury(child)
        finally:
            remove_dead_socket(self.endpoint)  # Now, since this process may be killed before the next core is there.


class FrontendPost(Post):
    """The listener stays open here, so that connections wait for a frontend that is on its way back."""

    def __init__(self, launch: FrontendLaunch, listener: socket.socket, most_restarts: int) -> None:
        super().__init__(launch, most_restarts)
        self._first, self._listener = launch, listener

    def drain(self) -> None:
        self._listener.close()
        super().drain()

    def close(self) -> None:
        self._listener.close()

    def _start(self) -> Child:
        launch = replace(self._first, listens="once welcomed") if self._was_ready else self._first
        return Child("frontend", "cypris.http", launch, [self._listener.fileno()])
