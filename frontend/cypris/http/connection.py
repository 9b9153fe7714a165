"""uvicorn's protocol, with the bounds that it lacks: on a request's head, and on a client that stalls."""

import asyncio
import contextlib
import fcntl
import logging
import socket
import struct
import termios
from http import HTTPStatus

import msgspec
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from cypris.errors import ApiError
from cypris.http.replies import error_object
from cypris.http.trace import ID_HEADER, Trace
from cypris.http.tracing import MOST_HEAD_BYTES, head_too_large, log_refusal
from cypris_proto.logs import FloodFilter

SEND_SECONDS = 30.0  # For a client to take any of what waits for it.
HEAD_SECONDS = 90.0  # For the next request's head. It is longer than a connection is kept alive.
CHECK_SECONDS = 5.0

_BYTES_ACKED = struct.Struct("120xQ")  # Of Linux's tcp_info.

log = logging.getLogger(__name__)
for _flooded in (log, logging.getLogger("uvicorn.error")):
    _flooded.addFilter(FloodFilter("levelno"))


class Connection(HttpToolsProtocol):
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._head_bytes = self._unsent = self._taken = 0
        self._stalled = self._idle = 0.0  # Counted by checks, so a loop that is held up blames no client.
        self._timer = self.loop.call_later(CHECK_SECONDS, self._check)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        """The parser collects a head, or a chunked body's trailer, however long."""
        self._head_bytes += len(data)
        super().data_received(data)
        if self._head_bytes > MOST_HEAD_BYTES and not self.transport.is_closing():
            self._refuse(head_too_large())

    def on_headers_complete(self) -> None:
        self._head_bytes, self._idle = 0, 0.0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def resume_writing(self) -> None:
        self._stalled = 0.0
        super().resume_writing()

    def send_400_response(self, msg: str) -> None:
        self._refuse(ApiError(400, "the request is not valid HTTP"))

    def _refuse(self, error: ApiError) -> None:
        (trace := Trace.of_request()).error = error
        log_refusal(trace, error.status, "an unreadable request")
        body = msgspec.json.encode(error_object(error))
        head = (
            f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}\r\n{ID_HEADER}: {trace.id}\r\n"
            f"content-type: application/json\r\ncontent-length: {len(body)}\r\nconnection: close\r\n\r\n"
        )
        self.transport.write(head.encode() + body)
        self.transport.close()

    def _check(self) -> None:
        unsent, taken = self.transport.get_write_buffer_size(), _bytes_taken(self.transport)
        is_sending, is_answering = holds_bytes(self.transport), self.cycle and not self.cycle.response_complete
        has_read = taken != self._taken or unsent < self._unsent
        self._stalled = self._stalled + CHECK_SECONDS if is_sending and not has_read else 0.0
        self._idle = 0.0 if is_sending or is_answering else self._idle + CHECK_SECONDS
        self._unsent, self._taken = unsent, taken
        if self._stalled >= SEND_SECONDS:
            log.warning("A client has read nothing for %g s, so its connection is closed.", SEND_SECONDS)
        if self._stalled >= SEND_SECONDS or self._idle >= HEAD_SECONDS:
            self.transport.abort()  # `close` would wait for the client to read.
        else:
            self._timer = self.loop.call_later(CHECK_SECONDS, self._check)


def holds_bytes(transport: asyncio.Transport) -> bool:
    """Unsent, in this process. TLS hides those that are encrypted, but they wait only while the kernel has some."""
    if transport.get_write_buffer_size():
        return True
    if transport.get_extra_info("sslcontext") and (link := transport.get_extra_info("socket")):
        with contextlib.suppress(OSError, ValueError):
            return any(fcntl.ioctl(link.fileno(), termios.TIOCOUTQ, bytes(4)))
    return False


def _bytes_taken(transport: asyncio.Transport) -> int:
    """By the peer so far, or 0 if unknown. The transport's buffer shrinks only after a megabyte or so has gone."""
    if link := transport.get_extra_info("socket"):
        with contextlib.suppress(OSError, struct.error):
            return int(_BYTES_ACKED.unpack(link.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_ACKED.size))[0])
    return 0
