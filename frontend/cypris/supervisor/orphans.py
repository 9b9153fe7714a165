"""The processes whose parent has died. They become this one's children, so that it can tell when they are gone."""

import contextlib
import ctypes
import logging
import os
import time
from pathlib import Path

PATIENCE_SECONDS = 60.0  # A worker that was killed may take long to hand back its memory.
_PR_SET_CHILD_SUBREAPER = 36

log = logging.getLogger(__name__)


class Orphans:
    """None is killed: ours die with their parent, and as a container's first process this one also gets strangers."""

    def __init__(self) -> None:
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
        self._deadlines = dict.fromkeys(_children(), 0.0)  # By pid, until when it is waited for.

    def reap(self, own: set[int]) -> None:
        while True:  # One that dies meanwhile may leave orphans of its own.
            found = _children() - own
            if (living := {pid for pid in found if not os.waitpid(pid, os.WNOHANG)[0]}) == found:
                break
        self._deadlines = {pid: self._deadlines.get(pid, time.monotonic() + PATIENCE_SECONDS) for pid in living}

    def linger(self, own: set[int]) -> bool:
        """Whether any is still worth waiting for."""
        self.reap(own)
        for pid, deadline in self._deadlines.items():
            if 0 < deadline < time.monotonic():
                log.warning("Process %d has outlived its parent by %.0f s, and is left alone.", pid, PATIENCE_SECONDS)
                self._deadlines[pid] = 0
        return any(self._deadlines.values())


def _children() -> set[int]:
    children = set()
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError):  # It has just ended.
            if int(Path("/proc", pid, "stat").read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                children.add(int(pid))
    return children
