"""The outermost layer: it gives every reply its id, and logs refusals and failures without the client's text."""

import asyncio
import contextlib
import logging
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from cypris.errors import ApiError
from cypris.http.replies import error_response, route_path
from cypris.http.trace import ID_HEADER, TRACE, Trace
from cypris_proto.logs import FloodFilter, frames_of

MOST_HEAD_BYTES = 2**16
LINGER_SECONDS = 5.0
POLLED_PATHS = {"/health", "/health/ready", "/health/live", "/metrics"}
PLAIN_STATUSES = {408, 413, 429, 431, 500, 503}  # Their messages quote nothing of a request. Others may.

log = logging.getLogger(__name__)
log.addFilter(FloodFilter("status"))


def head_too_large() -> ApiError:
    return ApiError(431, f"the URL and headers are larger than the limit of {MOST_HEAD_BYTES} bytes")


def log_refusal(trace: Trace, status: int, target: str) -> None:
    error, level = trace.error, logging.WARNING if status == 429 or status >= 500 else logging.INFO
    code = error and error.code
    is_shown = error and (status in PLAIN_STATUSES or log.isEnabledFor(logging.DEBUG))
    cause = f": {str(error)[:300]!r}" if is_shown else f" ({code})" if code else ""
    fields = trace.fields(status=status, target=target, code=code)
    log.log(level, "%s: %s got %d%s", trace.title, target, status, cause, extra=fields)


class Tracing:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = _Exchange(scope, receive, send)
        head = len(scope["path"]) + len(scope["query_string"]) + sum(len(a) + len(b) for a, b in scope["headers"])
        app = self._app if head <= MOST_HEAD_BYTES else error_response(head_too_large(), scope)
        try:
            await app(scope, exchange.receive, exchange.send)
        except Exception as error:
            await exchange.fail(error)
        else:
            exchange.end()


class _Exchange:
    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scope, self._receive, self._send = scope, receive, send
        headers = dict(scope["headers"])
        self._trace = scope[TRACE] = Trace.of_request(headers.get(ID_HEADER.encode(), b""))
        self._is_sending = b"transfer-encoding" in headers or headers.get(b"content-length", b"0") != b"0"
        self._status, self._is_logged = 0, route_path(scope) in POLLED_PATHS

    async def receive(self) -> Message:
        message = await self._receive()
        self._is_sending = message.get("more_body", False)
        return message

    async def send(self, message: Message) -> None:
        if not self._status:
            message = self._start(message)
        elif self._is_sending and self._status >= 400:
            await self._linger(message)
            message = {"type": "http.response.body"}
        await self._send(message)

    def end(self) -> None:
        if self._status == 200 and (error := self._trace.error):  # It was a stream's last event.
            log_refusal(self._trace, error.status, self._target())

    async def fail(self, error: Exception) -> None:
        """A reply that has begun is left unfinished, which closes its connection."""
        fields = self._trace.fields(status=500, target=self._target())
        if not (is_shown := log.isEnabledFor(logging.DEBUG)):
            fields["exception"] = frames_of(error)
        log.error("%s: %s failed.", self._trace.title, self._target(), exc_info=is_shown and error, extra=fields)
        self._is_logged = True
        if not self._status:
            reply = ApiError(500, "the frontend failed on this request; its log has the cause")
            await error_response(reply, self._scope)(self._scope, self.receive, self.send)

    def _start(self, message: Message) -> Message:
        self._status, name = message["status"], self._trace.id.encode()
        headers = [*message["headers"], (ID_HEADER.encode(), name)]
        if route_path(self._scope).startswith("/v1/messages"):
            headers.append((b"request-id", name))
        if self._status == 408 or self._scope["app"].state.draining:
            headers.append((b"connection", b"close"))
        if self._status >= 400 and not self._is_logged:
            log_refusal(self._trace, self._status, self._target())
        return {**message, "headers": headers}

    async def _linger(self, refusal: Message) -> None:
        """Most clients read only when they have sent all. To close before that would reset the connection unread."""
        await self._send({**refusal, "more_body": True})
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(LINGER_SECONDS):
                while self._is_sending:
                    await self.receive()

    def _target(self) -> str:
        return f"{self._scope['method']} {quote(route_path(self._scope)[:128])}"
