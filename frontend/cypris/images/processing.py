"""Gives images to the processes that decode them, and remembers the results: chats send theirs again each turn."""

import hashlib
import json
import os
import threading
from pathlib import Path
from typing import Any

import msgspec

from cypris.errors import ApiError, BadRequestError
from cypris.images import decoding_process
from cypris.images.decoding_process import MOST_SECONDS, Job
from cypris.images.holds import message_of
from cypris.images.processors import Processed
from cypris.sandbox import Sandbox, StoppedError
from cypris_proto.engine_messages import HoldImage
from cypris_proto.images import ImageInterface

MOST_CACHED_BYTES = 2**30

_decode = msgspec.msgpack.Decoder(HoldImage).decode
_READING = threading.Lock()  # PIL reads a file when first asked for pixels, and one image may be in many prompts.


class Processing:
    """Any thread but the event loop's may call `process`."""

    def __init__(self, interface: ImageInterface, processes: int) -> None:
        setup = msgspec.to_builtins(interface)
        self._sandbox = Sandbox(decoding_process.__name__, lambda: setup, processes, starts_slowly=True)
        self._sandbox.prepare()
        self._cached: dict[bytes, Processed] = {}  # Least recently used first.
        self._cached_bytes, self._lock = 0, threading.Lock()

    def process(self, source: Any, where: str, salt: str, *, is_small: bool) -> Processed:
        job, bulk = _job(source, where, is_small, salt)
        hashed = hashlib.sha256(json.dumps(job).encode())
        hashed.update(bulk)
        with self._lock:
            processed = self._cached.get(key := hashed.digest())
        return self._remember(key, processed or self._ask(job, bulk, where))

    def close(self) -> None:
        self._sandbox.close()
        with self._lock:
            self._cached, self._cached_bytes = {}, 0

    def _ask(self, job: Job, bulk: bytes, where: str) -> Processed:
        try:
            answer, message = self._sandbox.exchange(job, bulk)
        except StoppedError as error:
            if error.timed_out:
                raise BadRequestError(where, f"reading the image ran over the limit of {MOST_SECONDS} s") from None
            raise ApiError(500, f"{where}: the process that reads images ended with status {error.status}") from None
        if message:
            return Processed(image=_decode(message).image, **answer)
        status, problem = answer
        raise BadRequestError(where, problem) if status == 400 else ApiError(status, f"{where}: {problem}")

    def _remember(self, key: bytes, processed: Processed) -> Processed:
        with self._lock:
            if key not in self._cached:
                self._cached_bytes += len(message_of(processed.image))
            self._cached[key] = processed = self._cached.pop(key, processed)
            while self._cached_bytes > MOST_CACHED_BYTES:
                self._cached_bytes -= len(message_of(self._cached.pop(next(iter(self._cached))).image))
        return processed


def _job(source: Any, where: str, is_small: bool, salt: str) -> tuple[Job, bytes]:
    if isinstance(source, str):
        return Job("data URL", (0, 0), is_small, salt), source.encode(errors="replace")
    try:
        if isinstance(source, bytes | os.PathLike):
            content = source if isinstance(source, bytes) else Path(source).read_bytes()
            return Job("file", (0, 0), is_small, salt), content
        from PIL import Image

        from cypris.images.decoding import as_seen

        with _READING:
            seen = as_seen(source if isinstance(source, Image.Image) else Image.fromarray(source))
        return Job("RGB", seen.size, is_small, salt), seen.tobytes()
    except (OSError, TypeError, ValueError) as error:
        raise BadRequestError(where, str(error)) from None
