"""HTTP responses: JSON, errors, and a generation as JSON or as server-sent events."""

import asyncio
import logging
import time
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, Protocol

import msgspec
from fastapi import Response
from starlette.types import Receive, Scope, Send

from cypris.errors import ApiError
from cypris.generation import Delta, Generation
from cypris.http.offload import offload

Json = dict[str, Any]

ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 500: "server_error", 503: "server_error"}

log = logging.getLogger(__name__)
_encode = msgspec.json.Encoder().encode


def json_response(content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(_encode(content), status, headers, "application/json")


def error_response(error: ApiError) -> Response:
    headers = {401: {"www-authenticate": "Bearer"}, 503: {"retry-after": "1"}}.get(error.status)
    return json_response(_error_object(error), error.status, headers)


def _error_object(error: ApiError) -> Json:
    kind = ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"error": {"message": str(error), "type": kind, "param": error.field, "code": error.code}}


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

    def __init__(self, generation: Generation, wording: Wording, headers: dict[str, str], *, stream: bool) -> None:
        self._generation, self._wording, self._stream = generation, wording, stream
        self._extra_headers = {**headers, "x-request-id": wording.id}
        self.status_code, self.background = 200, None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        generation, started = self._generation, time.monotonic()
        watcher = asyncio.create_task(self._cancel_on_disconnect(receive))
        try:
            generation.start()
            if self._stream:
                await self._send_events(send)
            else:
                deltas = [delta async for batch in generation for delta in batch]
                if not generation.cancelled:
                    response = await offload(self._wording.size(deltas), partial(self._whole, deltas))
                    await response(scope, receive, send)
        except ApiError as error:
            await error_response(error)(scope, receive, send)
        finally:
            watcher.cancel()
            generation.cancel()
            log.info(
                "%s %s: %d prompt tokens (%d cached) and %d output tokens in %.2f s",
                self._wording.id,
                "cut short" if generation.cancelled else "finished",
                generation.prompt_tokens,
                generation.cached_tokens,
                generation.output_tokens,
                time.monotonic() - started,
            )

    def _whole(self, deltas: list[Delta]) -> Response:
        return json_response(self._wording.whole(deltas), 200, self._extra_headers)

    async def _cancel_on_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._generation.cancel()

    async def _send_events(self, send: Send) -> None:
        self.media_type = "text/event-stream"
        self.init_headers({**self._extra_headers, "cache-control": "no-cache", "x-accel-buffering": "no"})
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        try:
            async for deltas in self._generation:
                if events := await offload(self._wording.size(deltas), partial(_events, self._wording.chunks(deltas))):
                    await send({"type": "http.response.body", "body": events, "more_body": True})
            closing = self._wording.closing_chunks()
        except ApiError as error:
            closing = [_error_object(error)]
        await send({"type": "http.response.body", "body": _events(closing) + b"data: [DONE]\n\n"})


def _events(chunks: Iterable[Json]) -> bytes:
    return b"".join([b"data: %b\n\n" % _encode(chunk) for chunk in chunks])
