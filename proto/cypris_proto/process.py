"""Child processes that get a typed launch message and never outlive their parent.

Parent and child hold the two ends of a socket, the lifeline. The kernel closes an end when its
process dies, however it dies, so each side learns of the other's death by reading to the end.
"""

import contextlib
import ctypes
import logging
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NoReturn, TypeVar

import msgspec

from cypris_proto.errors import StartupError
from cypris_proto.launch import Launch
from cypris_proto.logs import configure_logging

LaunchT = TypeVar("LaunchT", bound=Launch)

STOP_SECONDS = 5.0
DRAIN_SIGNAL = signal.SIGUSR1  # Tells a child to finish what is open, and then to exit with 0.
_PR_SET_PDEATHSIG = 1
_BEAT, _BEAT_OF_SERVICE = b"\0", b"\1"  # JSON has neither, so they may fall anywhere among the lines.
log = logging.getLogger(__name__)


class _LastWords(msgspec.Struct, tag=True):
    cause: str
    gave_up: bool


class _Bequest(msgspec.Struct, tag=True):
    launch: str


class Child:
    """The parent's handle. It is readable when there is something to `listen` to."""

    def __init__(
        self,
        name: str,
        module: str,
        launch: Launch,
        fds: Iterable[int] = (),
        output: int | None = None,
        *,
        variables: Mapping[str, str] | None = None,
        cores: Sequence[int] = (),
    ) -> None:
        self.name = name
        self.launch = launch  # Or the one that it has bequeathed.
        self.report: str | None = None  # What it gave to `Parent.report_ready`.
        self.beats, self.has_served = 0, False
        self.last_words: str | None = None  # Why it failed, if it could say.
        self.gave_up = False
        self._unread = b""
        self._lifeline, theirs = socket.socketpair()
        with theirs:
            # -P keeps the working directory off sys.path. In a session of its own, the child does not
            # get the terminal's Ctrl-C: the parent stops its children in order.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", module],
                stdin=theirs.fileno(),
                stdout=output,
                stderr=output,
                pass_fds=tuple(fds),
                start_new_session=True,
                env={**os.environ, **variables} if variables else None,
            )
        self.pid = self._process.pid
        with contextlib.suppress(ConnectionError, ProcessLookupError):  # Its death is for `listen` to find.
            if cores:
                os.sched_setaffinity(self.pid, cores)
            self._lifeline.sendall(msgspec.json.encode(launch) + b"\n")

    def fileno(self) -> int:
        return self._lifeline.fileno()

    def listen(self) -> bool:
        """Take in what the child has sent, or wait for something. False once it has died."""
        try:
            heard = self._lifeline.recv(2**16)
        except ConnectionError:
            return False
        words = heard.translate(None, _BEAT + _BEAT_OF_SERVICE)
        self.beats += len(heard) - len(words)
        self.has_served |= _BEAT_OF_SERVICE in heard
        *lines, self._unread = (self._unread + words).split(b"\n")
        for line in lines:
            match msgspec.json.decode(line, type=str | _LastWords | _Bequest):
                case str(report):
                    self.report = report
                case _LastWords(cause, gave_up):
                    self.last_words, self.gave_up = cause, gave_up
                case _Bequest(launch):
                    self.launch = msgspec.json.decode(launch, type=type(self.launch))
        return bool(heard)

    def read_report(self) -> str | None:
        """Waits for it. None if the child has failed first."""
        while self.report is None and self.last_words is None and self.listen():
            pass
        return self.report

    def ask(self) -> None:
        """Make the child call its `Parent.on_question`, whatever its main thread is doing."""
        with contextlib.suppress(ConnectionError):
            self._lifeline.send(b"?")

    def wait(self, timeout: float | None = None) -> int:
        """Reap the child, and return its exit status. What outlasts the timeout, or the child itself, is killed."""
        if self._lifeline.fileno() != -1:  # Only once: later, its id may be another's.
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(timeout)
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)
            self._lifeline.close()
        return self._process.wait()

    def obituary(self) -> str:
        status = self.wait(STOP_SECONDS)
        if status < 0:
            hint = " (did the machine run out of memory?)" if status == -signal.SIGKILL else ""
            return f"the {self.name} was killed by {_signal_name(-status)}{hint}"
        return f"the {self.name} exited with status {status}"

    def disown(self) -> None:
        """For a fork of the parent, whose copy of the lifeline would keep the child alive."""
        self._lifeline.close()

    def send_signal(self, number: int) -> None:
        self._process.send_signal(number)
        self._process.send_signal(signal.SIGCONT)  # A stopped process would not act on it.


def _signal_name(number: int) -> str:
    """Most real-time signals have only a number."""
    return next((each.name for each in signal.Signals if each == number), f"signal {number}")


def stop_children(children: list[Child], seconds: float = STOP_SECONDS) -> None:
    for child in children:
        child.send_signal(signal.SIGTERM)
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
        self.on_question: Callable[[], None] = lambda: None
        self.last_words: str | None = None  # The parent gets them when this process ends.
        self._gave_up = False
        self._folders: list[Path] = []
        _signal_at_parents_death(signal.SIGCONT)  # A stopped process would not see the lifeline end.

    def die_together(self) -> None:
        """For a child with nothing to clean up: the kernel kills it, even while it is stuck in a library."""
        _signal_at_parents_death(signal.SIGKILL)

    def read_launch(self, kind: type[LaunchT]) -> LaunchT:
        with self._lifeline.makefile("rb") as lines:
            launch = msgspec.json.decode(lines.readline() or sys.exit(1), type=kind)
        self._folders = launch.temporary_folders()
        return launch

    def report_ready(self, report: str) -> None:
        self._send(report)

    def beat(self, served: bool = False) -> None:
        """A sign of life, which never blocks. With `served`, a later death of this process is no part of a loop."""
        with contextlib.suppress(ConnectionError, BlockingIOError):
            self._lifeline.send(_BEAT_OF_SERVICE if served else _BEAT, socket.MSG_DONTWAIT)

    def bequeath(self, launch: Launch) -> None:
        """What to start this process with, should it be started again."""
        self._send(_Bequest(msgspec.json.encode(launch).decode()))

    def give_up(self, cause: str) -> None:
        """Before an exit that no restart is to follow."""
        self.last_words, self._gave_up = cause, True

    def send_last_words(self) -> None:
        if self.last_words:
            self._send(_LastWords(self.last_words.encode(errors="replace").decode(), self._gave_up))

    def _send(self, message: str | _LastWords | _Bequest) -> None:
        with contextlib.suppress(ConnectionError):
            self._lifeline.sendall(msgspec.json.encode(message) + b"\n")

    def watch(self) -> None:
        """For a thread of its own: answers the parent's questions, and ends this process once the parent is gone."""
        with contextlib.suppress(ConnectionError):
            while self._lifeline.recv(1):
                self.on_question()
        for folder in self._folders:
            _remove_folder(folder)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(STOP_SECONDS)
        os._exit(1)


def _remove_folder(folder: Path) -> None:
    """Again if need be, since a starting engine may be putting its socket there."""
    for _ in range(2):
        shutil.rmtree(folder, ignore_errors=True)


def _signal_at_parents_death(number: int) -> None:
    """Strictly, at the end of the thread that started this process."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(number))


def run_child(name: str, kind: type[LaunchT], main: Callable[[LaunchT, Parent], None]) -> NoReturn:
    """The entry point of every child. SIGTERM is its order to stop, and comes by itself if the parent dies."""
    parent = Parent()
    launch = parent.read_launch(kind)
    configure_logging(launch.log_name(name), launch.logging)
    threading.Thread(target=parent.watch, daemon=True).start()
    try:
        main(launch, parent)
    except StartupError as error:
        log.error("%s", error)
        parent.last_words = str(error)
        sys.exit(1)
    except Exception as error:
        parent.last_words = f"the {name} failed: {type(error).__name__}: {error}"
        raise
    finally:
        parent.send_last_words()
    sys.exit(0)
