"""A generation as Kobold words it, and the notes that let any frontend check or abort it."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Iterator

from cypris.bodies.decoding import Json
from cypris.engine_client import EngineClient
from cypris.generation import Delta, Generation
from cypris.http.generating import GenerationResponse
from cypris_proto.engine_messages import MOST_NOTE_BYTES, KeyNote

BYTES_PER_TOKEN = 32
NOTE_SECONDS = 0.2  # How far a check can lag.
REPEAT_SECONDS = 5.0  # The core forgets a note that is not repeated.


class KoboldWording:
    def __init__(self, generation: Generation) -> None:
        self.id = f"kai-{secrets.token_hex(16)}"
        self._generation = generation

    def size(self, deltas: list[Delta]) -> int:
        return BYTES_PER_TOKEN * len(deltas)

    def whole(self, deltas: list[Delta]) -> Json:
        return {"results": list(map(_result, self._generation.by_choice(deltas)))}

    def chunks(self, deltas: list[Delta]) -> Iterator[Json]:
        return ({"token": delta.text, "finish_reason": delta.finish} for delta in deltas if delta.text or delta.finish)

    def closing_chunks(self) -> list[Json]:
        return []


def _result(deltas: list[Delta]) -> Json:
    """An aborted choice has no reason."""
    return {"text": "".join(delta.text for delta in deltas), "finish_reason": deltas[-1].finish if deltas else None}


class KoboldResponse(GenerationResponse):
    EVENT = b"event: message\ndata: %b\n\n"
    ERROR_EVENT = b"event: error\ndata: %b\n\n"
    END = b""


class KeyedResponse(KoboldResponse):
    """While it runs, it tells the core its first choice's text."""

    def __init__(
        self, engine: EngineClient, key: bytes, generation: Generation, headers: dict[str, str], *, stream: bool
    ) -> None:
        super().__init__(generation, KoboldWording(generation), headers, stream=stream)
        self._engine, self._key, self._id = engine, key, engine.new_id()
        self._text = bytearray()

    async def _batches(self) -> AsyncIterator[list[Delta]]:
        self._post(finished=False)
        poster = asyncio.create_task(self._keep_posting())
        try:
            async for deltas in self._generation:
                self._text += "".join(delta.text for delta in deltas if delta.choice.index == 0).encode()
                yield deltas
        finally:
            poster.cancel()
            self._post(finished=True)

    async def _keep_posting(self) -> None:
        posted_length, posted_at = 0, time.monotonic()
        while True:
            await asyncio.sleep(NOTE_SECONDS)
            if len(self._text) > posted_length or time.monotonic() - posted_at > REPEAT_SECONDS:
                self._post(finished=False)
                posted_length, posted_at = len(self._text), time.monotonic()

    def _post(self, *, finished: bool) -> None:
        note = KeyNote(self._key, self._id, bytes(self._text[:MOST_NOTE_BYTES]), finished)
        self._engine.post_note(note, self._generation.cancel)
