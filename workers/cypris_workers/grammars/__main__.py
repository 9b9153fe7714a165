"""The matchers' process."""

import contextlib
import functools
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import msgspec

from cypris_proto.process import Parent, run_child
from cypris_workers.grammars.matchers import Matchers
from cypris_workers.grammars.messages import Compile, Line, MatchersLaunch, map_masks

STACK_BYTES = 2**26  # Compiling recurses. What a frontend's main thread could compile must fit.


def main(launch: MatchersLaunch, parent: Parent) -> None:
    matchers = Matchers(launch.text)
    threading.stack_size(STACK_BYTES)
    threading.Thread(target=_answer, args=(launch.compiling_fd, Compile, matchers.compile), daemon=True).start()
    masks = map_masks(launch.masks_fd, launch.text.vocab_size)
    _answer(launch.filling_fd, list[Line], functools.partial(matchers.fill, masks=masks))


def _answer(fd: int, kind: Any, work: Callable[[Any], object]) -> None:
    decode = msgspec.msgpack.Decoder(kind).decode
    with Connection(fd) as link, contextlib.suppress(EOFError, ConnectionError):
        while True:
            link.send_bytes(msgspec.msgpack.encode(work(decode(link.recv_bytes()))))


if __name__ == "__main__":
    run_child("matchers", MatchersLaunch, main)
