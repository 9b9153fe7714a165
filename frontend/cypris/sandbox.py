"""Work that a client can make arbitrarily costly. Only a process can be stopped in the midst of it.

The process reads its setup, and then answers one job at a time. All are lines of JSON.
"""

import contextlib
import json
import queue
import resource
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

MOST_PROCESSES = 4
MOST_MEMORY = 2**30
PATIENCE_SECONDS = 0.1  # How long a job waits for a busy process before another is started, which takes as long.


class StoppedError(Exception):
    """The process ended before it had answered."""

    def __init__(self, status: int) -> None:
        self.status, self.timed_out = status, status == -signal.SIGPROF


class _Process:
    """It is replaced when it has ended. It ends by itself when its input is closed."""

    def __init__(self, module: str, setup: bytes) -> None:
        self._module, self._setup = module, setup
        self._start()

    def _start(self) -> None:
        command, pipe = [sys.executable, "-P", "-m", self._module], subprocess.PIPE
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, start_new_session=True)
        self._stop = weakref.finalize(self, _stop, self._process)
        self._unsent = self._setup

    def ask(self, job: bytes) -> Any:
        if self._process.poll() is not None:
            self._stop()
            self._start()
        answer = b""
        try:
            answer = self._exchange(job)
        finally:
            if not answer.endswith(b"\n"):  # Also after an interrupt, whose answer the next job would get.
                self._stop()
        if not answer.endswith(b"\n"):
            raise StoppedError(self._process.returncode)
        return json.loads(answer)

    def _exchange(self, job: bytes) -> bytes:
        assert self._process.stdin and self._process.stdout
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(self._unsent + job)
            self._process.stdin.flush()
        self._unsent = b""
        return self._process.stdout.readline()


class Sandbox:
    """Processes of a module that calls `answer_jobs`. They start as they are needed, and so is `setup` called."""

    def __init__(self, module: str, setup: Callable[[], object]) -> None:
        self._module, self._setup = module, setup
        self._idle: queue.LifoQueue[_Process] = queue.LifoQueue()
        self._started, self._starting = 0, threading.Lock()

    def prepare(self) -> None:
        """Starts the first process, which the first job would otherwise wait for."""
        self._grow_to(1)

    def close(self) -> None:
        """Ends the idle processes. A job would start another."""
        with self._starting, contextlib.suppress(queue.Empty):
            while self._idle.get_nowait():
                self._started -= 1

    def ask(self, job: object) -> Any:
        line, process = _line(job), self._take()
        try:
            return process.ask(line)
        finally:
            self._idle.put(process)

    def _take(self) -> _Process:
        self.prepare()
        while True:
            with contextlib.suppress(queue.Empty):
                return self._idle.get(timeout=PATIENCE_SECONDS)
            self._grow_to(MOST_PROCESSES)

    def _grow_to(self, most: int) -> None:
        """By one process."""
        with self._starting:
            if self._started < most:
                self._idle.put(_Process(self._module, _line(self._setup())))
                self._started += 1


def answer_jobs(set_up: Callable[[Any], Callable[[Any], object]], seconds_for: Callable[[int], float]) -> None:
    """The process's main function. A job gets processor time by its size in bytes."""
    with contextlib.suppress(ValueError):  # The limit is lower already.
        resource.setrlimit(resource.RLIMIT_AS, (MOST_MEMORY, MOST_MEMORY))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # It ends the process.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    work = set_up(json.loads(sys.stdin.readline() or sys.exit()))
    for job in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, seconds_for(len(job)))
        print(json.dumps(work(json.loads(job))), flush=True)


def _line(value: object) -> bytes:
    return json.dumps(value).encode() + b"\n"


def _stop(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(BrokenPipeError), process:
        process.kill()
