"""The sampling rank's handle on its matchers. If their process fails, so do only the requests that have grammars."""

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

from cypris_proto.description import TextInterface
from cypris_proto.process import Child
from cypris_proto.worker_messages import MATCHERS_LOST, Prepare, Prepared
from cypris_workers.grammars.messages import Bits, Compile, Line, MatchersLaunch, map_masks, mask_words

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
            child = Child("matchers", "cypris_workers.grammars", MatchersLaunch("warning", text, *fds), fds)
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


class RemoteMatchers:
    def __init__(self, lines: int, vocab_size: int) -> None:
        self._lines, self._words = lines, mask_words(vocab_size)
        self._text: TextInterface | None = None
        self._process: _Process | None = None
        self._starting, self._background = threading.Lock(), ThreadPoolExecutor(1)

    def prepare(self, order: Prepare, report: Callable[[Prepared], None]) -> None:
        """Returns at once. Another thread reports each grammar."""
        self._text = order.text or self._text
        for index, grammar in enumerate(order.grammars):
            self._background.submit(self._compile, Compile(grammar, [] if index else order.forgotten), report)

    def fill(self, lines: list[Line]) -> tuple[Bits, dict[int, str]]:
        """The allowed tokens, which the next call overwrites; and by line, the faults that allow none."""
        try:
            process = self._running()
            return process.masks[: len(lines)], process.ask(process.filling, lines)
        except (OSError, EOFError):
            return np.zeros((len(lines), self._words), np.int32), dict.fromkeys(range(len(lines)), MATCHERS_LOST)

    def _compile(self, order: Compile, report: Callable[[Prepared], None]) -> None:
        try:
            process = self._running()
            fault = process.ask(process.compiling, order)
        except (OSError, EOFError):
            fault = MATCHERS_LOST
        report(Prepared(order.grammar.name, fault))

    def _running(self) -> _Process:
        assert self._text, "the core prepares a grammar before any step has it"
        with self._starting:
            if not (self._process and self._process.kill.alive):
                self._process = _Process(self._text, self._lines)
            return self._process
