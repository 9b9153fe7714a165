"""Runs a generation as an HTTP response: as JSON, or as server-sent events."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable
from functools import partial

import msgspec
from fastapi import Response
from starlette.types import Receive, Scope, Send

from cypris.bodies.decoding import Json
from cypris.errors import ApiError
from cypris.generation import Delta, Generation
from cypris.generation.wording import Wording
from cypris.http.pings import PingedStream
from cypris.http.replies import error_object, error_response, json_response, log_end, until_disconnect
from cypris.http.room import pass_to_engine
from cypris.http.trace import trace_of
from cypris.offload import offload

_encode = msgspec.json.Encoder().encode


class GenerationResponse(Response):
    """Runs the generation while the client stays. Leaving frees its pages, whether it streams or not."""

    EVENT = ERROR_EVENT = b"data: %b\n\n"
    END = b"data: [DONE]\n\n"
    PING = b": ping\n\n"
    # For clients that take every line for JSON, but for the blank ones. Two, since some cut the stream at each pair.
    BLANK_PING = b"\n\n"

    def __init__(self, generation: Generation, wording: Wording, headers: dict[str, str], *, stream: bool) -> None:
        self._generation, self._wording, self._stream = generation, wording, stream
        self._extra_headers = headers
        self.status_code, self.background = 200, None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        pass_to_engine(scope)
        trace_of(scope).own_id, started = self._wording.id, time.monotonic()
        watcher = asyncio.create_task(self._cancel_on_disconnect(receive))
        try:
            self._generation.start()
            if self._stream:
                await self._send_events(scope, send)
            else:
                deltas = [delta async for batch in self._batches() for delta in batch]
                if not watcher.done():
                    response = await offload(self._wording.size(deltas), partial(self._whole, deltas))
                    await self._before_the_end()
                    await response(scope, receive, send)
        except ApiError as error:
            await error_response(error, scope)(scope, receive, send)
        finally:
            watcher.cancel()
            self._generation.cancel()
            self._log(scope, started)

    def _log(self, scope: Scope, started: float) -> None:
        generation = self._generation
        log_end(
            scope,
            started,
            "{prompt_tokens} prompt tokens ({cached_tokens} cached) and {output_tokens} output tokens",
            is_whole=not generation.cancelled,
            prompt_tokens=generation.prompt_tokens,
            cached_tokens=generation.cached_tokens,
            output_tokens=generation.output_tokens,
        )

    def _batches(self) -> AsyncIterator[list[Delta]]:
        return aiter(self._generation)

    async def _before_the_end(self) -> None:
        """Runs when the reply is worded, and its last bytes are not yet sent."""

    def _whole(self, deltas: list[Delta]) -> Response:
        return json_response(self._wording.whole(deltas), 200, self._extra_headers)

    async def _cancel_on_disconnect(self, receive: Receive) -> None:
        await until_disconnect(receive)
        self._generation.cancel()

    async def _send_events(self, scope: Scope, send: Send) -> None:
        self.media_type = "text/event-stream"
        self.init_headers({**self._extra_headers, "cache-control": "no-cache", "x-accel-buffering": "no"})
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        stream = PingedStream(send, self._ping())
        try:
            async for deltas in self._batches():
                chunks = self._wording.chunks(deltas)
                if events := await offload(self._wording.size(deltas), partial(self._events, chunks)):
                    await stream.send(events)
            closing = self._events(self._wording.closing_chunks())
            await self._before_the_end()
        except ApiError as error:
            trace_of(scope).error, closing = error, self._failure(error, scope)
            self._generation.cancel()  # Its other choices need not wait for a slow reader.
        finally:
            stream.stop()
        await send({"type": "http.response.body", "body": closing + self.END})

    def _ping(self) -> bytes:
        """Clients that offer tools have real parsers."""
        layout = self._generation.request.layout
        return self.PING if layout and layout.tools.allowed else self.BLANK_PING

    def _events(self, chunks: Iterable[Json]) -> bytes:
        return b"".join([self.EVENT % _encode(chunk) for chunk in chunks])

    def _failure(self, error: ApiError, scope: Scope) -> bytes:
        return self.ERROR_EVENT % _encode(error_object(error, scope))


class NamedEventsResponse(GenerationResponse):
    """Each event is named after its chunk's `type`."""

    ERROR_EVENT = b"event: error\ndata: %b\n\n"
    END = b""

    def _ping(self) -> bytes:
        return self.PING

    def _events(self, chunks: Iterable[Json]) -> bytes:
        return b"".join([b"event: %b\ndata: %b\n\n" % (chunk["type"].encode(), _encode(chunk)) for chunk in chunks])
