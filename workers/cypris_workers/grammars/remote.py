"""The handle on the matchers of one tokenizer. If their process fails, so do only the requests that have grammars."""

import contextlib
import logging
import os
import socket
import struct
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from cypris_proto.description import TextInterface
from cypris_proto.logs import log_config
from cypris_proto.process import Child
from cypris_proto.sampling import Grammar
from cypris_proto.worker_messages import MATCHERS_LOST, Prepared
from cypris_workers.grammars.messages import Bits, Compile, Line, MatchersLaunch, count_masks, map_masks, mask_words

HUNG_SECONDS = 60

log = logging.getLogger(__name__)


def _link() -> tuple[Connection, socket.socket]:
    """Our end and theirs. A large question to a process that hangs would otherwise block for ever."""
    ours, theirs = socket.socketpair()
    ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", HUNG_SECONDS, 0))
    return Connection(ours.detach()), theirs


class _Process:
    def __init__(self, text: TextInterface, lines: int) -> None:
        (self.compiling, compiling), (self.filling, filling) = _link(), _link()
        with compiling, filling, open(os.memfd_create("cypris-masks"), "wb") as memory:
            os.posix_fallocate(memory.fileno(), 0, 4 * lines * mask_words(text.vocab_size))
            self.masks = map_masks(memory.fileno(), text.vocab_size)
            fds = compiling.fileno(), filling.fileno(), memory.fileno()
            child = Child(
                "matchers",
                "cypris_workers.grammars",
                MatchersLaunch(replace(log_config(), logging_level="warning"), text, *fds),
                fds,
            )
        self.kill = weakref.finalize(self, child.wait, 0)

    def ask(self, link: Connection, question: object) -> Any:
        """Raises OSError or EOFError, having ended the process."""
        try:
            link.send_bytes(msgspec.msgpack.encode(question))
            if not link.poll(HUNG_SECONDS):
                raise TimeoutError
            return msgspec.msgpack.decode(link.recv_bytes())
        except (OSError, EOFError):
            if self.kill.alive:
                log.warning("The matchers' process failed, with status %s. Another takes its place.", self.kill())
            raise


def lost_masks(lines: list[Line]) -> tuple[Bits, dict[int, str]]:
    count = count_masks(lines)
    return np.zeros((count, 0), np.int32), dict.fromkeys(range(count), MATCHERS_LOST)


class RemoteMatchers:
    """Only `fill` waits. Another thread does the rest, in order."""

    def __init__(self, text: TextInterface, lines: int) -> None:
        self.text, self._lines = text, lines
        self._process: _Process | None = None
        self._starting, self._background = threading.Lock(), ThreadPoolExecutor(1)

    def compile(self, grammar: Grammar, report: Callable[[Prepared], None]) -> None:
        self._background.submit(self._compile, grammar, report)

    def forget(self, names: list[str]) -> None:
        self._background.submit(self._forget, names)

    def close(self) -> None:
        self._background.submit(lambda: self._process and self._process.kill())
        self._background.shutdown(wait=False)

    def fill(self, lines: list[Line]) -> tuple[Bits, dict[int, str]]:
        """The allowed tokens, which the next call overwrites; and by mask, the faults that allow none."""
        try:
            process = self._running()
            return process.masks[: count_masks(lines)], process.ask(process.filling, lines)
        except (OSError, EOFError):
            return lost_masks(lines)

    def _compile(self, grammar: Grammar, report: Callable[[Prepared], None]) -> None:
        try:
            process = self._running()
            fault = process.ask(process.compiling, Compile(grammar, []))
        except (OSError, EOFError):
            fault = MATCHERS_LOST
        report(Prepared(grammar.name, fault))

    def _forget(self, names: list[str]) -> None:
        if process := self._process:
            with contextlib.suppress(OSError, EOFError):
                process.ask(process.compiling, Compile(None, names))

    def _running(self) -> _Process:
        with self._starting:
            if not (self._process and self._process.kill.alive):
                self._process = _Process(self.text, self._lines)
            return self._process
