"""The requests that one generation has open at the engine."""

import asyncio
import time
from collections.abc import Callable, Collection
from functools import partial
from typing import Literal

from msgspec.structs import replace

from cypris.engine_client import EngineClient
from cypris.errors import ApiError
from cypris.generation.choice import Delta
from cypris.replicas.flight import Party
from cypris.served_model import ServedModel
from cypris_proto.engine_messages import Ended, EndReason, Output, TokenRequest
from cypris_proto.images import Image

# With so many outputs unread, and a few steps' more, its requests leave the engine until the reader is back.
MOST_UNREAD = 1024
UNREAD_STEPS = 8

Reader = Callable[[Output, list[Delta]], None]  # It adds to the deltas, or raises the output's error.


class Link(Party):
    def __init__(self, engine: EngineClient, model: ServedModel) -> None:
        super().__init__(model)
        self.engine = engine
        self.readers: dict[int, Reader] = {}
        self.series: set[Series] = set()
        self._inbox: list[Output] = []
        self._woken, self._is_read = asyncio.Event(), False
        self._error: ApiError | None = None
        self._give_back: Callable[[], None] | None = None

    def hold(self, images: Collection[Image]) -> None:
        """For all of its requests, until it closes."""
        holds = self.engine.images(self.model).holds
        holds.take(images)
        self._give_back = partial(holds.give_back, images)

    def submit(self, spec: TokenRequest, reader: Reader) -> None:
        self.readers[spec.id] = reader
        self.engine.submit(self, spec)

    def release(self, request_id: int) -> None:
        """The request has given all that is wanted of it."""
        del self.readers[request_id]
        self.engine.abort([request_id], "stop")

    def close(self) -> None:
        self.engine.abort(list(self.readers), "abort")
        self.readers.clear()
        for series in list(self.series):
            series.end("error" if self._error else "abort", 0)
        if give_back := self._give_back:
            self._give_back = None
            give_back()
        self._woken.set()

    def receive(self, output: Output) -> None:
        self._inbox.append(output)
        if not self._is_read and len(self._inbox) >= MOST_UNREAD + UNREAD_STEPS * len(self.readers):
            self.engine.pause(self)
        self._woken.set()

    def fail(self, error: ApiError) -> None:
        self._error = error
        self._woken.set()

    async def read(self) -> list[Delta]:
        """Waits for outputs, and hands all that have piled up to their readers. An error comes after them."""
        if self._error and not self._inbox:
            raise self._error
        self._is_read = True
        await self._woken.wait()
        self._is_read = False
        self._woken.clear()
        outputs, self._inbox = self._inbox, []
        deltas: list[Delta] = []
        for output in outputs:
            if reader := self.readers.get(output.id):
                try:
                    reader(output, deltas)
                except ApiError as error:
                    self._error = error
        if self.is_paused:
            self.engine.resume(self)
        return deltas


class Series:
    """Requests that carry on one another's work. The engine's metrics count them as one."""

    def __init__(self, link: Link, prompt_len: int) -> None:
        self._link, self._prompt_len = link, prompt_len
        self._began = self._first_token_at = 0.0
        self._id = link.engine.new_id()

    def submit(self, spec: TokenRequest, reader: Reader) -> None:
        part: Literal["first", "later"] = "later" if self._began else "first"
        self._began = self._began or time.monotonic()
        self._link.series.add(self)
        self._link.submit(replace(spec, id=self._link.engine.new_id(), part=part, series=self._id), reader)

    def saw_token(self) -> None:
        self._first_token_at = self._first_token_at or time.monotonic()

    def end(self, reason: EndReason, output_len: int) -> None:
        now = time.monotonic()
        self._link.series.remove(self)
        decoding = now - (self._first_token_at or now)
        ended = Ended(reason, self._prompt_len, output_len, now - self._began, decoding)
        self._link.engine.report(self._link, ended)
