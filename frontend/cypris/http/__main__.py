"""A frontend's process."""

import asyncio
import contextlib
import gc
import logging
import os
import resource
import socket

import uvicorn
import uvloop
from fastapi import FastAPI

from cypris.embeddings.request import longest_input
from cypris.engine_client import EngineClient
from cypris.errors import EngineDownError
from cypris.http import replies
from cypris.http.app import build_app
from cypris.http.connection import Connection
from cypris.http.root_path import EitherPrefix
from cypris.http.server import CLOSING_SECONDS, Server
from cypris_proto.config import HttpConfig
from cypris_proto.errors import StartupError
from cypris_proto.launch import FrontendLaunch
from cypris_proto.process import Parent, run_child

KEEP_ALIVE_SECONDS = 75  # Longer than clients and proxies keep theirs, so that they are the ones to close.
BACKLOG = 2**16 - 1  # The kernel cuts it down to net.core.somaxconn.
MOST_FILES = 2**20
WELCOME_SECONDS = 10

log = logging.getLogger(__name__)


async def _serve(launch: FrontendLaunch, parent: Parent) -> None:
    http, listener = launch.http, socket.socket(fileno=launch.listener_fd)
    engine = EngineClient(launch.endpoints, http.allowed_media_domains, http.recovery_timeout)
    app, url = build_app(engine, http), _url(http, listener.getsockname()[1])
    server = Server(_uvicorn_config(app, http), app, engine, parent)

    async def listen() -> None:
        await _await_engines(launch, engine)
        gc.freeze()
        await server.serve([listener])

    async def report() -> None:
        await server.listening.wait()
        if not engine.welcomed.is_set():
            log.info("Listening at %s, with no engine yet.", url)
            parent.report_ready("")  # It has started, but has nothing to announce.
            await engine.welcomed.wait()
        with contextlib.suppress(EngineDownError):
            engine.require_model().prompts.template.prepare()
        gc.freeze()
        parent.report_ready(_ready_line(engine, http, url))
        await asyncio.Future()

    await next(asyncio.as_completed([engine.run(), listen(), report()]))


async def _await_engines(launch: FrontendLaunch, engine: EngineClient) -> None:
    """Until then connections go to the other frontends, or wait, rather than come to one that cannot serve them."""
    if launch.listens == "once welcomed":
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(engine.welcomed.wait(), WELCOME_SECONDS)
    elif launch.listens == "once all serve":
        await engine.welcomed.wait()
        while launch.endpoints[1:] and engine.serving_engines < len(launch.endpoints):
            await asyncio.sleep(0.05)


def _uvicorn_config(app: FastAPI, http: HttpConfig) -> uvicorn.Config:
    root_path = f"/{http.root_path.strip('/')}".rstrip("/")
    config = uvicorn.Config(
        EitherPrefix(app) if root_path else app,
        http=Connection,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        backlog=BACKLOG,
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
    return config


def _url(http: HttpConfig, port: int) -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(http.host, http.host)
    return f"{'https' if http.ssl_certfile else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"


def _ready_line(engine: EngineClient, http: HttpConfig, url: str) -> str:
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


def _allow_many_files() -> None:
    """Each stream takes one, and the usual soft limit is 1024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):  # The hard limit may be more than the kernel allows.
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, MOST_FILES)), hard))


def main(launch: FrontendLaunch, parent: Parent) -> None:
    _allow_many_files()
    gc.set_threshold(20_000, 20, 20)  # Open requests are many objects and hardly any cycles.
    replies.log.disabled = launch.http.disable_log_requests
    uvloop.run(_serve(launch, parent))


if __name__ == "__main__":
    run_child("frontend", FrontendLaunch, main)
