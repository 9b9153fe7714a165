"""HTTP responses: JSON, errors, and a generation as JSON or as server-sent events."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Iterable, Mapping
from functools import partial
from typing import Any, Protocol

import msgspec
from fastapi import Response
from starlette.types import Receive, Scope, Send

from cypris.errors import ApiError, OverloadedError
from cypris.generation import Delta, Generation
from cypris.http.offload import offload
from cypris.http.pings import PingedStream
from cypris.http.room import pass_to_engine
from cypris.http.trace import trace_of

Json = dict[str, Any]

ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "server_error",
}
ANTHROPIC_ERROR_TYPES = ERROR_TYPES | {413: "request_too_large", 500: "api_error", 503: "overloaded_error"}

log = logging.getLogger(__name__)
_encode = msgspec.json.Encoder().encode


def json_response(content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(_encode(content), status, headers, "application/json")


def error_response(error: ApiError, scope: Scope) -> Response:
    headers = {401: {"www-authenticate": "Bearer"}, 503: {"retry-after": "1"}}.get(error.status)
    if isinstance(error, OverloadedError):
        headers = {"retry-after": str(error.retry_seconds)}
    trace_of(scope).error = error
    return json_response(error_object(error, scope), error.status, headers)


def route_path(scope: Scope) -> str:
    return str(scope["path"]).removeprefix(scope["root_path"])


def error_object(error: ApiError, scope: Scope | None = None) -> Json:
    """In the shape of the API that the path belongs to."""
    path = route_path(scope) if scope else ""
    if path.startswith("/v1/messages"):
        kind = ANTHROPIC_ERROR_TYPES.get(error.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": str(error)}}
    kind = ERROR_TYPES.get(error.status, "invalid_request_error")
    reply = {"error": {"message": str(error), "type": kind, "param": error.field, "code": error.code}}
    if path.startswith("/api/"):  # Kobold's clients read the one or the other.
        reply["detail"] = {"msg": str(error), "type": kind}
    return reply


async def until_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def log_end(scope: Scope, started: float, summary: str, *, is_whole: bool, **counts: int) -> None:
    """The line of a request that reached an engine. `summary` is a format for the `counts`."""
    if log.isEnabledFor(logging.INFO):
        trace, seconds = trace_of(scope), round(time.monotonic() - started, 3)
        outcome = f"failed with {trace.error.status}" if trace.error else "finished" if is_whole else "cut short"
        fields = trace.fields(outcome=outcome, seconds=seconds, **counts)
        log.info("%s %s: %s in %.2f s", trace.title, outcome, summary.format(**counts), seconds, extra=fields)


class Wording(Protocol):
    """How a dialect words one generation."""

    id: str

    def size(self, deltas: list[Delta]) -> int:
        """Roughly the bytes that wording these deltas next would write."""

    def whole(self, deltas: list[Delta]) -> Json: ...

    def chunks(self, deltas: list[Delta]) -> Iterable[Json]: ...

    def closing_chunks(self) -> Iterable[Json]: ...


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
