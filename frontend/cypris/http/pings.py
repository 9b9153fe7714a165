"""Keeps clients and proxies from giving up on a stream that waits."""

import asyncio

from starlette.types import Send

PING_SECONDS = 10.0


class PingedStream:
    """Sends `ping` after each silence. It has a task only while it does, and a token costs it a look at the clock."""

    def __init__(self, send: Send, ping: bytes) -> None:
        self._send, self._ping, self._loop = send, ping, asyncio.get_running_loop()
        self._spoke_at = self._loop.time()
        self._timer = self._loop.call_later(PING_SECONDS, self._check)
        self._pinging: asyncio.Task[None] | None = None

    async def send(self, events: bytes) -> None:
        self._spoke_at = self._loop.time()
        await self._send({"type": "http.response.body", "body": events, "more_body": True})

    def stop(self) -> None:
        self._timer.cancel()
        if self._pinging:
            self._pinging.cancel()

    def _check(self) -> None:
        if (left := self._spoke_at + PING_SECONDS - self._loop.time()) <= 0:
            left = PING_SECONDS
            if not self._pinging or self._pinging.done():
                self._pinging = self._loop.create_task(self.send(self._ping))
        self._timer = self._loop.call_later(left, self._check)
