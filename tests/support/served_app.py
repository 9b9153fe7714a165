"""The scripted engine's frontend on a real port, in this process, and clients that write HTTP by hand."""

import asyncio
import contextlib
import inspect
import json
import socket
from typing import NamedTuple

import uvicorn
import uvloop

from cypris.http.app import build_app
from cypris.http.connection import Connection
from cypris.http.root_path import EitherPrefix
from cypris_proto import engine_messages as messages
from cypris_proto.config import HttpConfig
from tests.support.scripted_engine import byte_text, encode, frontend

TEXT = byte_text()
WELCOME = messages.Welcome(["m"], "m", TEXT, 2**15, 5, 0)
ANSWER = encode(TEXT, "Yes</s>")


def generating_bodies(text="Hi"):
    turns = [{"role": "user", "content": text}]
    return {
        "/v1/completions": {"prompt": text},
        "/v1/chat/completions": {"messages": turns},
        "/v1/messages": {"messages": turns},
        "/v1/responses": {"input": text},
        "/api/v1/generate": {"prompt": text},
        "/api/extra/generate/stream": {"prompt": text},
    }


class Reply(NamedTuple):
    status: int
    headers: dict[str, str]
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


class Client:
    def __init__(self, reader, writer):
        self.reader, self.writer, self._has_body = reader, writer, True

    def send(self, path, body=None, headers=None, method=None):
        data = body if isinstance(body, bytes) else b"" if body is None else json.dumps(body).encode()
        headers = {"content-length": len(data)} | (headers or {})
        lines = [f"{method or ('GET' if body is None else 'POST')} {path} HTTP/1.1"]
        lines += [f"{name}: {value}" for name, value in headers.items() if value is not None]
        self.writer.write("\r\n".join([*lines, "", ""]).encode() + data)
        self._has_body = method != "HEAD"
        return self

    async def head(self):
        first, *lines = (await self.reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
        return Reply(int(first.split()[1]), dict(line.split(": ", 1) for line in lines), b"")

    async def chunk(self):
        return (await self.reader.readexactly(int(await self.reader.readline(), 16) + 2))[:-2]

    async def rest(self):
        chunks = []
        while chunk := await self.chunk():
            chunks.append(chunk)
        return b"".join(chunks)

    async def reply(self):
        head = await self.head()
        if length := head.headers.get("content-length"):
            return head._replace(body=await self.reader.readexactly(int(length) * self._has_body))
        return head._replace(body=await self.rest())


class Served:
    def __init__(self, rig, app, server, port):
        self.rig, self.app, self.url = rig, app, f"http://127.0.0.1:{port}"
        self.connections, self._port, self.clients = server.server_state.connections, port, []

    async def connect(self):
        """With small buffers, so that one that does not read is soon full."""
        (plain := socket.socket()).setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**14)
        plain.connect(("127.0.0.1", self._port))
        self.clients.append(Client(*await asyncio.open_connection(sock=plain, limit=2**13)))
        return self.clients[-1]

    async def open(self, *request, **more):
        return (await self.connect()).send(*request, **more)

    async def call(self, *request, **more):
        with contextlib.closing((client := await self.open(*request, **more)).writer):
            return await client.reply()


@contextlib.asynccontextmanager
async def served(welcome=WELCOME, **options):
    async with frontend(welcome) as rig:
        rig.script, app = ANSWER, build_app(rig.client, http := HttpConfig(**options))
        outer, listener = EitherPrefix(app) if http.root_path else app, socket.create_server(("127.0.0.1", 0))
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**14)
        config = uvicorn.Config(
            outer,
            http=Connection,
            ws="none",
            lifespan="off",
            root_path=http.root_path,
            log_config=None,
            access_log=False,
        )
        config.load()
        server = uvicorn.Server(config)
        server.lifespan = config.lifespan_class(config)
        await server.startup([listener])
        try:
            yield (site := Served(rig, app, server, listener.getsockname()[1]))
        finally:
            server.servers[0].close()
            for each in [*(client.writer for client in site.clients), *site.connections]:
                each.transport.abort()
            await asyncio.gather(*server.server_state.tasks)


def serving(welcome=WELCOME, **options):
    """Decorates a test that is a coroutine, and whose first argument is a `Served`."""

    def decorate(test):
        async def main(fixtures):
            async with served(welcome, **options) as site:
                await test(site, **fixtures)

        def run(**fixtures):
            uvloop.run(main(fixtures))

        run.__signature__ = inspect.Signature(list(inspect.signature(test).parameters.values())[1:])
        return run

    return decorate


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.005)
