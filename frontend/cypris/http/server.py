"""uvicorn's server, with the two ways in which a frontend stops: at once, or after its open requests."""

import asyncio
import contextlib
import socket
from types import FrameType

import uvicorn
from fastapi import FastAPI

from cypris.engine_client import EngineClient
from cypris.http.connection import holds_bytes
from cypris_proto.errors import StartupError
from cypris_proto.process import DRAIN_SIGNAL, Parent

CLOSING_SECONDS = 2
SETTLING_SECONDS = 0.1


class Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, app: FastAPI, engine: EngineClient, parent: Parent) -> None:
        super().__init__(config)
        self.listening = asyncio.Event()
        self._app, self._engine, self._parent = app, engine, parent
        self._loop, self._stopping = asyncio.get_running_loop(), asyncio.Event()
        self._draining: asyncio.Task[None] | None = None

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        try:
            for listener in sockets or []:
                listener.listen(self.config.backlog)
        except OSError as error:
            raise StartupError(f"another program took the port while the model loaded: {error.strerror}") from None
        self._loop.add_signal_handler(DRAIN_SIGNAL, self._begin_draining)
        await super().startup(sockets)
        self.listening.set()

    async def main_loop(self) -> None:
        """uvicorn's own wakes ten times a second, which is most of what an idle server costs."""
        has_served = False
        while not await self.on_tick(0):  # Tick 0 renews the Date header.
            if not has_served and (has_served := self.server_state.total_requests > 0):
                self._parent.beat(served=True)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), 1)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._loop.call_soon_threadsafe(self._engine.drop, "the server is shutting down")
        super().handle_exit(sig, frame)
        self._loop.call_soon_threadsafe(self._stopping.set)

    def _begin_draining(self) -> None:
        self._draining = self._draining or self._loop.create_task(self._drain())

    async def _drain(self) -> None:
        """A connection that is open gets one more reply, a 503, and is then closed. The supervisor has the deadline."""
        self._app.state.draining = True
        for server in self.servers:
            server.close()
        await asyncio.sleep(SETTLING_SECONDS)  # For the requests of connections that have just been accepted.
        while self.server_state.tasks or self._has_unsent_bytes():
            await asyncio.sleep(SETTLING_SECONDS)
        self.should_exit = True
        self._stopping.set()

    def _has_unsent_bytes(self) -> bool:
        return any(holds_bytes(connection.transport) for connection in self.server_state.connections)
