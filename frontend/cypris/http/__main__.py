"""A frontend's process."""

import asyncio
import contextlib
import gc
import os
import socket
from collections.abc import Callable
from types import FrameType

import uvicorn
import uvloop

from cypris.embeddings.request import longest_input
from cypris.engine_client import EngineClient
from cypris.errors import EngineDownError
from cypris.http import replies
from cypris.http.app import build_app
from cypris.http.root_path import EitherPrefix
from cypris_proto.config import HttpConfig
from cypris_proto.errors import StartupError
from cypris_proto.launch import FrontendLaunch
from cypris_proto.process import Parent, run_child

KEEP_ALIVE_SECONDS = 75  # Longer than clients and proxies keep theirs, so that they are the ones to close.
CLOSING_SECONDS = 2


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, engine: EngineClient, on_listening: Callable[[], None]) -> None:
        super().__init__(config)
        self._engine, self._on_listening = engine, on_listening
        self._loop, self._stopping = asyncio.get_running_loop(), asyncio.Event()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        try:
            for listener in sockets or []:
                listener.listen(self.config.backlog)
        except OSError as error:
            raise StartupError(f"another program took the port while the model loaded: {error.strerror}") from None
        await super().startup(sockets)
        self._on_listening()

    async def main_loop(self) -> None:
        """uvicorn's own wakes ten times a second, which is most of what an idle server costs."""
        while not await self.on_tick(0):  # Tick 0 renews the Date header.
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), 1)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._loop.call_soon_threadsafe(self._engine.drop, "the server is shutting down")
        super().handle_exit(sig, frame)
        self._loop.call_soon_threadsafe(self._stopping.set)


async def _serve(launch: FrontendLaunch, parent: Parent) -> None:
    http, listener = launch.http, socket.socket(fileno=launch.listener_fd)
    engine = EngineClient(launch.endpoints, http.allowed_media_domains, http.recovery_timeout)
    app, root_path = build_app(engine, http), f"/{http.root_path.strip('/')}".rstrip("/")
    config = uvicorn.Config(
        EitherPrefix(app) if root_path else app,
        http="httptools",
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        root_path=root_path,
        ssl_keyfile=http.ssl_keyfile and os.path.expanduser(http.ssl_keyfile),
        ssl_certfile=http.ssl_certfile and os.path.expanduser(http.ssl_certfile),
        ssl_ca_certs=http.ssl_ca_certs and os.path.expanduser(http.ssl_ca_certs),
        ssl_cert_reqs=http.ssl_cert_reqs,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=CLOSING_SECONDS,
    )
    try:
        config.load()
    except OSError as error:
        raise StartupError(f"cannot load --ssl-certfile, --ssl-keyfile or --ssl-ca-certs: {error}") from None

    async def listen() -> None:
        # Not before: a connection would otherwise go to a frontend that cannot serve it yet.
        await engine.welcomed.wait()
        line = _ready_line(engine, http, listener.getsockname()[1])
        with contextlib.suppress(EngineDownError):
            engine.require_model().prompts.template.prepare()
        gc.freeze()
        await _Server(config, engine, lambda: parent.report_ready(line)).serve([listener])

    await next(asyncio.as_completed([engine.run(), listen()]))


def _ready_line(engine: EngineClient, http: HttpConfig, port: int) -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(http.host, http.host)
    url = f"{'https' if http.ssl_certfile else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"
    try:
        model = engine.require_model()
    except EngineDownError as error:
        return f"Cypris is ready at {url}, without a model: {error}"
    route, body = "completions", '{"prompt": "Hello", "max_tokens": 64}'
    pooling = None if model.abilities.generates else model.abilities.pooling
    if pooling and pooling.task == "score":
        route, body = "rerank", '{"query": "Hello", "documents": ["Hi", "Bye"]}'
    elif pooling:
        route, body = "embeddings", '{"input": "Hello"}'
    elif model.prompts.template.usable:
        route, body = "chat/completions", '{"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 64}'
    context = longest_input(model) if pooling else model.max_model_len
    key = ' -H "Authorization: Bearer $KEY"' if http.api_keys else ""
    return (
        f"Cypris is ready at {url}, serving {model.names[0]} with {context} tokens of context. Try:\n"
        f"  curl {url}/v1/{route}{key} -H 'Content-Type: application/json' -d '{body}'"
    )


def main(launch: FrontendLaunch, parent: Parent) -> None:
    replies.log.disabled = launch.http.disable_log_requests
    uvloop.run(_serve(launch, parent))


if __name__ == "__main__":
    run_child("frontend", FrontendLaunch, main)
