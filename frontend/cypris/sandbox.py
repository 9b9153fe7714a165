"""Work that a client can make arbitrarily costly. Only a process can be stopped in the midst of it.

The process reads its setup, and then answers one job at a time. Each of these is JSON, and perhaps a bulk of bytes.
"""

import contextlib
import json
import queue
import resource
import signal
import socket
import struct
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

MOST_PROCESSES = 4
MOST_MEMORY = 2**30
MOST_SETUP_SECONDS = 120  # Of processor time.
PATIENCE_SECONDS = 0.1  # How long a job waits for a busy process before another is started, which takes as long.

Parcel = tuple[bytes, bytes]  # JSON and bulk. An empty one is answered in kind, once the process is ready.

_SIZES = struct.Struct("QQ")


class StoppedError(Exception):
    """The process ended before it had answered."""

    def __init__(self, status: int) -> None:
        self.status, self.timed_out = status, status == -signal.SIGPROF


class _Process:
    """It is replaced when it has ended. It ends by itself when its socket is closed."""

    def __init__(self, module: str, setup: Parcel) -> None:
        self._module, self._setup = module, setup
        self._start()

    def _start(self) -> None:
        command, (self._link, theirs) = [sys.executable, "-P", "-m", self._module], socket.socketpair()
        self._link.setblocking(True)  # Whatever the program's default timeout.
        with theirs:
            self._process = subprocess.Popen(
                command, stdin=theirs.fileno(), stdout=subprocess.DEVNULL, start_new_session=True
            )
        self._stop = weakref.finalize(self, _stop, self._process, self._link)
        self._unsent = [self._setup]

    def ask(self, job: Parcel) -> Parcel:
        if self._process.poll() is not None:
            self._stop()
            self._start()
        try:
            parcels, self._unsent = [*self._unsent, job], []
            for parcel in parcels:
                _send(self._link, parcel)
            return _receive(self._link)
        except (EOFError, ConnectionError):
            self._stop()
            raise StoppedError(self._process.returncode) from None
        except BaseException:  # Such as an interrupt, whose answer the next job would get.
            self._stop()
            raise


class Sandbox:
    """Processes of a module that calls `answer_jobs`. They start as they are needed, and so is `setup` called."""

    def __init__(
        self, module: str, setup: Callable[[], object], most: int = MOST_PROCESSES, *, starts_slowly: bool = False
    ) -> None:
        """If it `starts_slowly`, they start one at a time, and each gets no job until it is ready."""
        self._module, self._setup, self._most, self._starts_slowly = module, setup, most, starts_slowly
        self._idle: queue.LifoQueue[_Process] = queue.LifoQueue()
        self._started, self._starting, self._is_warming = 0, threading.Lock(), False

    def prepare(self) -> None:
        """Starts the first process, which the first job would otherwise wait for."""
        self._grow_to(1)

    def close(self) -> None:
        """Ends the idle processes. A job would start another."""
        with self._starting, contextlib.suppress(queue.Empty):
            while self._idle.get_nowait():
                self._started -= 1

    def ask(self, job: object) -> Any:
        return self.exchange(job, b"")[0]

    def exchange(self, job: object, bulk: bytes) -> tuple[Any, bytes]:
        parcel, process = _parcel(job, bulk), self._take()
        try:
            answer, bulk = process.ask(parcel)
        finally:
            self._idle.put(process)
        return json.loads(answer), bulk

    def _take(self) -> _Process:
        self.prepare()
        while True:
            with contextlib.suppress(queue.Empty):
                return self._idle.get(timeout=PATIENCE_SECONDS)
            self._grow_to(self._most)

    def _grow_to(self, most: int) -> None:
        """By one process."""
        with self._starting:
            if self._started >= most or self._is_warming:
                return
            process = _Process(self._module, _parcel(self._setup()))
            self._started, self._is_warming = self._started + 1, self._starts_slowly
            if self._starts_slowly:
                threading.Thread(target=self._warm, args=[process], daemon=True).start()
            else:
                self._idle.put(process)

    def _warm(self, process: _Process) -> None:
        with contextlib.suppress(StoppedError, OSError):  # Its first job will start it again, and report the fault.
            process.ask((b"", b""))
        self._idle.put(process)
        self._is_warming = False


def answer_jobs(set_up: Callable[[Any], Callable[[Any], object]], seconds_for: Callable[[int], float]) -> None:
    """The process's main function. A job gets processor time by the size of its JSON in bytes."""

    def without_bulk(setup: Any) -> Callable[[Any, bytes], tuple[object, bytes]]:
        work = set_up(setup)
        return lambda job, _: (work(job), b"")

    limit_memory(MOST_MEMORY)
    answer_bulky_jobs(without_bulk, seconds_for)


def answer_bulky_jobs(
    set_up: Callable[[Any], Callable[[Any, bytes], tuple[object, bytes]]], seconds_for: Callable[[int], float]
) -> None:
    """The same for `exchange`. It leaves `limit_memory` to `set_up`."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # It ends the process.
    with socket.socket(fileno=0) as link, contextlib.suppress(EOFError, ConnectionError):
        link.setblocking(True)
        signal.setitimer(signal.ITIMER_PROF, MOST_SETUP_SECONDS)
        work = set_up(json.loads(_receive(link)[0]))
        while True:
            job, bulk = _receive(link)
            signal.setitimer(signal.ITIMER_PROF, seconds_for(len(job)))
            _send(link, _parcel(*work(json.loads(job), bulk)) if job else (b"", b""))


def limit_memory(most: int) -> None:
    with contextlib.suppress(ValueError):  # The limit is lower already.
        resource.setrlimit(resource.RLIMIT_AS, (most, most))


def _parcel(value: object, bulk: bytes = b"") -> Parcel:
    return json.dumps(value).encode(), bulk


def _send(link: socket.socket, parcel: Parcel) -> None:
    text, bulk = parcel
    link.sendall(_SIZES.pack(len(text), len(bulk)) + text, socket.MSG_NOSIGNAL)
    if bulk:
        link.sendall(bulk, socket.MSG_NOSIGNAL)


def _receive(link: socket.socket) -> Parcel:
    text, bulk = _SIZES.unpack(_read(link, _SIZES.size))
    return _read(link, text), _read(link, bulk)


def _read(link: socket.socket, size: int) -> bytes:
    """As a rule in one call and with no copy. A pipe would take the GIL again for every 64 KiB."""
    data = b""
    while len(data) < size:
        if not (more := link.recv(size - len(data), socket.MSG_WAITALL)):
            raise EOFError
        data += more
    return data


def _stop(process: subprocess.Popen[bytes], link: socket.socket) -> None:
    with process, link:
        process.kill()
