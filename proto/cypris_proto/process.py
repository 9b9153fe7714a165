"""Child processes that get a typed launch message and never outlive their parent.

Parent and child hold the two ends of a socket, the lifeline. The kernel closes an end when its
process dies, however it dies, so each side learns of the other's death by reading to the end.
"""

import contextlib
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable
from typing import NoReturn, TypeVar

import msgspec

from cypris_proto.config import LogLevel
from cypris_proto.errors import StartupError
from cypris_proto.launch import Launch

LaunchT = TypeVar("LaunchT", bound=Launch)

STOP_SECONDS = 5.0
log = logging.getLogger(__name__)


class Child:
    """The parent's handle. It is readable when the child reports ready, and again when it dies."""

    def __init__(self, name: str, module: str, launch: Launch, fds: Iterable[int] = ()) -> None:
        self.name = name
        self._lifeline, theirs = socket.socketpair()
        with theirs:
            # -P keeps the working directory off sys.path. In a session of its own, the child does not
            # get the terminal's Ctrl-C: the parent stops its children in order.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", module], stdin=theirs.fileno(), pass_fds=tuple(fds), start_new_session=True
            )
        self._lifeline.sendall(msgspec.json.encode(launch) + b"\n")

    def fileno(self) -> int:
        return self._lifeline.fileno()

    def read_report(self) -> str | None:
        """What the child gave to `Parent.report_ready`, or None if it has died."""
        with contextlib.suppress(ConnectionError), self._lifeline.makefile("rb", buffering=0) as lines:
            if line := lines.readline():
                return msgspec.json.decode(line, type=str)
        return None

    def wait(self, timeout: float | None = None) -> int:
        """Reap the child, killing it if it outlasts the timeout. Returns its exit status."""
        try:
            self._process.wait(timeout)
        except subprocess.TimeoutExpired:
            self._process.kill()
        self._lifeline.close()
        return self._process.wait()

    def obituary(self) -> str:
        status = self.wait(STOP_SECONDS)
        if status < 0:
            hint = " (did the machine run out of memory?)" if status == -signal.SIGKILL else ""
            return f"the {self.name} was killed by {signal.Signals(-status).name}{hint}"
        return f"the {self.name} exited with status {status}"

    def terminate(self) -> None:
        self._process.terminate()


def stop_children(children: list[Child], seconds: float = STOP_SECONDS) -> None:
    for child in children:
        child.terminate()
    deadline = time.monotonic() + seconds
    for child in children:
        child.wait(max(0.0, deadline - time.monotonic()))


class Parent:
    """The child's end of the lifeline."""

    def __init__(self) -> None:
        self._lifeline = socket.socket(fileno=os.dup(0))
        # Programs that this process runs, such as compilers, must not inherit the lifeline.
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)

    def read_launch(self, kind: type[LaunchT]) -> LaunchT:
        with self._lifeline.makefile("rb") as lines:
            return msgspec.json.decode(lines.readline() or sys.exit(1), type=kind)

    def report_ready(self, report: str) -> None:
        with contextlib.suppress(ConnectionError):
            self._lifeline.sendall(msgspec.json.encode(report) + b"\n")

    def follow_to_the_grave(self) -> None:
        with contextlib.suppress(ConnectionError):
            self._lifeline.recv(1)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(STOP_SECONDS)
        os._exit(1)


def configure_logging(name: str, level: LogLevel) -> None:
    """Our own loggers speak at `level`; libraries only warn."""
    logging.basicConfig(format=f"%(asctime)s %(levelname)-7s {name:<8} %(message)s", datefmt="%H:%M:%S")
    for package in ("__main__", "cypris", "cypris_engine", "cypris_workers", "cypris_proto"):
        logging.getLogger(package).setLevel(level.upper())


def run_child(name: str, kind: type[LaunchT], main: Callable[[LaunchT, Parent], None]) -> NoReturn:
    """The entry point of every child. SIGTERM is its order to stop, and comes by itself if the parent dies."""
    parent = Parent()
    launch = parent.read_launch(kind)
    configure_logging(name, launch.logging_level)
    threading.Thread(target=parent.follow_to_the_grave, daemon=True).start()
    try:
        main(launch, parent)
    except StartupError as error:
        log.error("%s", error)
        sys.exit(1)
    sys.exit(0)
