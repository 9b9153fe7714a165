"""Processes that outlast the command that started them, and are found again by a later one."""

import contextlib
import os
import signal
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, Self

STATE, PARENT, START_TIME = 0, 1, 19  # Of the fields that follow the name in /proc/PID/stat.


class Process(NamedTuple):
    pid: int
    birth: str  # The boot and the moment of its start. A later process with the same id has another.

    @classmethod
    def of(cls, pid: int) -> Self:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return cls(pid, f"{boot} {fields[START_TIME]}" if (fields := _status(pid)) else "")

    def is_alive(self) -> bool:
        return bool(self.birth) and self == self.of(self.pid)

    def send(self, number: int) -> None:
        if self.is_alive():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)


def with_descendants(processes: Iterable[Process]) -> list[Process]:
    """Of those that are alive."""
    everyone = (int(entry) for entry in os.listdir("/proc") if entry.isdigit())
    parents = {pid: int(fields[PARENT]) for pid in everyone if (fields := _status(pid))}
    found = [process for process in processes if process.is_alive()]
    for process in found:
        children = (Process.of(pid) for pid, parent in parents.items() if parent == process.pid)
        found += [child for child in children if child not in found]
    return found


def outwait(processes: list[Process], seconds: float) -> None:
    """Those that have not ended by then are killed."""
    if not _have_ended(processes, seconds):
        for process in with_descendants(processes):
            process.send(signal.SIGKILL)
        _have_ended(processes, 10)


def _have_ended(processes: list[Process], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while any(process.is_alive() for process in processes):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True


def _status(pid: int) -> list[str]:
    """Empty for one that has ended, reaped or not."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
    except OSError:
        return []
    return fields if fields and fields[STATE] not in "ZX" else []
