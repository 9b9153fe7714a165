"""Reads an adapter's own text files in a child process.

The tokenizers library holds the GIL for most of a second over a large vocabulary, and some files need transformers,
whose import takes longer still.
"""

import os
import select
from pathlib import Path

import msgspec
from msgspec.structs import replace

from cypris_proto.description import TextInterface
from cypris_proto.errors import StartupError
from cypris_proto.launch import Launch
from cypris_proto.logs import log_config
from cypris_proto.process import Child, Parent, run_child
from cypris_workers.adapters.own_text import GENERATION, BaseText, files_among, gather_text
from cypris_workers.checkpoint.repository import TOKENIZER_FILES, Repository
from cypris_workers.checkpoint.tokenizer import (
    SLOW_TOKENIZER_FILES,
)

TEXT_FILES = [*TOKENIZER_FILES, *SLOW_TOKENIZER_FILES, GENERATION]
LARGEST_FILE = 2**26
MOST_SECONDS = 300


class TextLaunch(Launch, frozen=True):
    base: BaseText
    repository: Repository
    folder: str
    vocab_size: int
    result_fd: int


def read_own_text(base: BaseText, repository: Repository, vocab_size: int) -> TextInterface | None:
    """None if all of it is the base's."""
    folder = repository.fetch(["adapter_config.json", *TEXT_FILES])
    if paths := files_among(folder, TEXT_FILES):
        if large := [path for path in paths if path.stat().st_size > LARGEST_FILE]:
            raise StartupError(f"{large[0]} is larger than the limit of {LARGEST_FILE} bytes")
        text = _ask_child(base, repository, folder, vocab_size)
    else:
        ends = [token for token in base.served.end_tokens if token < vocab_size]
        text = replace(base.served, vocab_size=vocab_size, end_tokens=ends)
    return None if text == base.served else text


def _ask_child(base: BaseText, repository: Repository, folder: Path, vocab_size: int) -> TextInterface:
    with open(os.memfd_create("cypris-adapter-text"), "rb") as result:
        logs = replace(log_config(), logging_level="error")
        launch = TextLaunch(logs, base, repository, str(folder), vocab_size, result.fileno())
        child = Child("reader of its tokenizer", __name__, launch, [result.fileno()])
        try:
            (waiter := select.poll()).register(child, select.POLLIN)
            if not waiter.poll(1000 * MOST_SECONDS):
                raise StartupError(f"reading its tokenizer took more than {MOST_SECONDS} s")
            if (fault := child.read_report()) != "":
                raise StartupError(fault or child.last_words or child.obituary())
        finally:
            child.wait(0)
        result.seek(0)
        return msgspec.msgpack.decode(result.read(), type=TextInterface)


def _main(launch: TextLaunch, parent: Parent) -> None:
    """It reports the fault, which is empty if there is a result."""
    parent.die_together()
    try:
        text = gather_text(launch.base, launch.repository, Path(launch.folder), launch.vocab_size)
    except StartupError as error:
        parent.report_ready(str(error))
        return
    with open(launch.result_fd, "wb") as result:
        result.write(msgspec.msgpack.encode(text))
    parent.report_ready("")


if __name__ == "__main__":
    run_child("adapter", TextLaunch, _main)
