"""The output file, which is also all that a later run needs to resume.

A result is appended as soon as it is there. Its id is a hash of the model's options and of its input line, which
proves what it answers. In the end the results are put in the input's order, in a new file that replaces the old one.
"""

import fcntl
import hashlib
import logging
import os
import shutil
import sys
from pathlib import Path
from typing import Annotated, BinaryIO

import msgspec

from cypris.bodies.decoding import Json
from cypris.errors import ApiError
from cypris.http.replies import error_object
from cypris.offline.batch.ledger import Ledger, Line
from cypris_proto.config import ModelConfig
from cypris_proto.errors import StartupError

ID_PREFIX = "batch_req_"
OPENING = f'{{"id":"{ID_PREFIX}'.encode()  # Of every result.
LONGEST_RESULT = 2**30

log = logging.getLogger(__name__)


class _Failure(msgspec.Struct):
    line: int


class _Result(msgspec.Struct):
    id: Annotated[str, msgspec.Meta(pattern=f"^{ID_PREFIX}[0-9a-f]{{32}}$")]
    custom_id: str | None
    error: _Failure | None


def model_digest(model: ModelConfig) -> str:
    """Of the options that name the weights, the tokenizer, the template, the parsers and what else decides a result."""
    folders = [os.path.normpath(name) for name in (model.model, model.tokenizer or model.model)]
    options = [*folders, model.revision, model.tokenizer_revision, model.chat_template]
    if (parsers := [model.tool_call_parser, model.reasoning_parser]) != ["auto", "auto"]:
        options += parsers  # Only then, so that results from before there were parsers can be resumed.
    if any(
        later := [model.task not in ("auto", "generate") and model.task, model.pooler_config, model.mm_processor_kwargs]
    ):
        options.append(ascii(later))  # Likewise.
    return hashlib.sha256(ascii(options).encode()).hexdigest()


def result_id(digest: str, text: bytes, refusal: str = "") -> str:
    return ID_PREFIX + hashlib.sha256(ascii([digest, refusal]).encode() + text).hexdigest()[:32]


def success(line: Line, reply: Json) -> bytes:
    return _encode(line, {"status_code": 200, "request_id": reply["id"], "body": reply}, None)


def failure(line: Line, error: ApiError) -> bytes:
    body = error_object(error)
    summary = {"code": error.code or body["error"]["type"], "message": f"line {line.number}: {error}"}
    response = {"status_code": error.status, "request_id": line.id, "body": body}
    return _encode(line, response, summary | {"param": error.field, "line": line.number})


def _encode(line: Line, response: Json, error: Json | None) -> bytes:
    return msgspec.json.encode({"id": line.id, "custom_id": line.custom_id, "response": response, "error": error})


class Results:
    def __init__(self, name: str, ledger: Ledger, source: os.stat_result) -> None:
        """Nothing in the file changes until `tidy`. A pipe or a device is only written to."""
        self._name, self._ledger, self._path = name, ledger, Path(name).resolve()
        to_stdout = name in ("-", "/dev/stdout")
        self.resumable = not to_stdout and (os.path.isfile(name) or not os.path.exists(name))
        target = os.dup(sys.stdout.fileno()) if to_stdout else name
        self._file = open(target, "a+b" if self.resumable else "ab")  # noqa: SIM115 (see close)
        status = os.fstat(self._file.fileno())
        if os.path.samestat(status, source) and not self._file.isatty():
            raise StartupError(f"{name} is the input file: give the results a file of their own")
        if self.resumable and not (_lock(self._file) and os.path.samestat(status, self._path.stat())):
            raise StartupError(f"another run is writing to {name}")

    def close(self) -> None:
        self._file.close()

    def recall(self, *, with_errors: bool) -> None:
        """Enter an earlier run's results in the ledger. Raises if the file holds anything else."""
        if not self.resumable:
            return
        start, related, outdated = self._file.seek(0), False, 0
        for row, text in enumerate(iter(lambda: self._file.readline(LONGEST_RESULT), b""), 1):
            if result := self._read(row, text):
                number = self._ledger.number_of_id(result.id)
                if number and (not result.error or (with_errors and result.error.line == number)):
                    self._ledger.record(number, start, len(text.rstrip()), failed=bool(result.error))
                elif result.error:
                    outdated += 1
                else:
                    others = "another model, revision, tokenizer or chat template"
                    raise self._foreign(f"its line {row} answers a request that is not in this input, or {others}")
                related = related or bool(number or self._ledger.number_of_custom_id(result.custom_id))
            start += len(text)
        if outdated and not related:
            raise self._foreign("it holds the errors of another input")
        if outdated:
            log.info("Dropping %d errors from %s, whose lines have changed or are tried again.", outdated, self._name)

    def write(self, number: int, result: bytes, *, failed: bool) -> None:
        start = self._file.seek(0, os.SEEK_END) if self.resumable else 0
        self._file.write(result + b"\n")
        self._file.flush()
        self._ledger.record(number, start, len(result), failed=failed)

    def tidy(self) -> None:
        """Leave the ledger's results in the file, in order, and nothing else."""
        if not self.resumable or self._is_tidy():
            return
        draft = self._path.with_name(f".{self._path.name}.cypris")
        draft.unlink(missing_ok=True)
        old, self._file = self._file, draft.open("x+b")
        try:
            _lock(self._file)
            shutil.copymode(self._path, draft)
            for number, start, size in self._ledger.results():
                self._ledger.move(number, self._file.tell())
                old.seek(start)
                self._file.write(old.read(size) + b"\n")
            self._file.flush()
            os.fsync(self._file.fileno())
            draft.replace(self._path)
        finally:
            draft.unlink(missing_ok=True)
            old.close()

    def _is_tidy(self) -> bool:
        end = 0
        for _, start, size in self._ledger.results():
            if start != end:
                return False
            end += size + 1
        return end == self._file.seek(0, os.SEEK_END)

    def _read(self, row: int, text: bytes) -> _Result | None:
        """None for a blank line, and for a last one that was cut short."""
        try:
            return msgspec.json.decode(text, type=_Result)
        except (ValueError, RecursionError):
            torn = not text.endswith(b"\n") and OPENING.startswith(text[: len(OPENING)])
            if torn or text.isspace():
                return None
        raise self._foreign(f"its line {row} is not a result of cypris run-batch")

    def _foreign(self, why: str) -> StartupError:
        return StartupError(f"{self._name} cannot be resumed: {why}. Choose another output file, or add --overwrite")


def _lock(file: BinaryIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)  # Some network file systems have no locks.
    return True
