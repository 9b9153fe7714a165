"""Streams that wait for the engine, and connections that wait for their client."""

import asyncio
import logging
import platform
import socket
import ssl

import anthropic
import openai
import pytest
import uvloop

from cypris.http import connection, pings
from cypris.http.connection import holds_bytes
from cypris_proto import engine_messages as messages
from tests.support.served_app import ANSWER, generating_bodies, serving, until
from tests.support.server import write_certificate

BODIES = generating_bodies()
COUNTS_BYTES = pytest.mark.skipif(platform.release() == "4.4.0", reason="gVisor does not count a socket's bytes")
TOOLS = {"tools": [{"type": "function", "function": {"name": "look"}}]}


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(connection, "CHECK_SECONDS", 0.02)
    monkeypatch.setattr(connection, "SEND_SECONDS", 0.2)
    monkeypatch.setattr(pings, "PING_SECONDS", 0.01)


@pytest.mark.parametrize(
    ("path", "more", "ping"),
    [
        ("/v1/completions", {}, b"\n\n"),
        ("/v1/chat/completions", {}, b"\n\n"),
        ("/v1/chat/completions", TOOLS, b": ping\n\n"),
        ("/v1/messages", {}, b'event: ping\ndata: {"type": "ping"}\n\n'),
        ("/v1/responses", {}, b": ping\n\n"),
        ("/api/extra/generate/stream", {"genkey": "a"}, b"\n\n"),
    ],
)
@serving()
async def test_a_stream_is_pinged_before_its_first_token_and_between_tokens(site, impatient, path, more, ping):
    site.rig.script = []
    client = await site.open(path, BODIES[path] | more | {"stream": True})
    request = await site.rig.submitted.get()
    assert (await client.head()).status == 200
    for output in (messages.Output(request.id, ANSWER[:1]), messages.Output(request.id, ANSWER[1:], finish="stop")):
        for _ in range(2):
            while await client.chunk() != ping:
                pass
        site.rig.send(messages.Outputs([output]))
        while await client.chunk() == ping:
            pass
    await client.rest()
    await asyncio.sleep(3 * pings.PING_SECONDS)
    assert (await client.send("/health").reply()).status == 200  # No ping follows the end.


def test_only_silence_is_filled(monkeypatch):
    async def run():
        now, sent = [0.0], []
        monkeypatch.setattr(asyncio.get_running_loop(), "time", lambda: now[0])

        async def send(message):
            sent.append((now[0], message["body"]))

        stream = pings.PingedStream(send, b"ping")
        for now[0] in range(1, 60):
            for _ in range(4):
                await asyncio.sleep(0)
            if now[0] in (9, 18, 27):
                await stream.send(b"token")
        return [second for second, body in sent if body == b"ping"]

    assert asyncio.run(run()) == [37, 47, 57]


@serving()
async def test_the_sdks_read_past_pings(site, impatient):
    async def answer_late():
        while True:
            request = await site.rig.submitted.get()
            await asyncio.sleep(5 * pings.PING_SECONDS)
            site.rig.send(messages.Outputs([messages.Output(request.id, ANSWER, finish="stop")]))

    site.rig.script, engine, chat = [], asyncio.create_task(answer_late()), BODIES["/v1/messages"] | {"model": "m"}
    async with openai.AsyncOpenAI(base_url=f"{site.url}/v1", api_key="none") as client:
        chunks = await client.chat.completions.create(**chat, stream=True)
        assert "".join([chunk.choices[0].delta.content or "" async for chunk in chunks]) == "Yes"
        async with client.responses.stream(model="m", input="Hi") as stream:
            assert (await stream.get_final_response()).output_text == "Yes"
    theirs = anthropic.AsyncAnthropic(base_url=site.url, api_key="none")
    async with theirs, theirs.messages.stream(**chat, max_tokens=9) as stream:
        assert await stream.get_final_text() == "Yes"
    engine.cancel()


@serving()
async def test_a_stream_that_nobody_reads_holds_little_and_is_ended(site, impatient, caplog, monkeypatch):
    caplog.set_level(logging.INFO, "cypris")
    monkeypatch.setattr(connection, "SEND_SECONDS", 600)
    site.rig.script = []
    await site.open("/v1/completions", {"prompt": "Hi", "stream": True, "max_tokens": 30000})
    request, (link,) = await site.rig.submitted.get(), site.connections
    for _ in range(200):  # Their events make 0.7 MB.
        await site.rig.tell(messages.Outputs([messages.Output(request.id, ANSWER[:1] * 20)]))
        await asyncio.sleep(0.001)
    assert link.flow.write_paused and link.transport.get_write_buffer_size() < 2**18
    monkeypatch.setattr(connection, "SEND_SECONDS", 0.2)
    await until(lambda: " cut short: 2 prompt tokens" in caplog.text)
    assert "A client has read nothing" in caplog.text


@serving()
async def test_a_whole_reply_that_nobody_reads_is_dropped(site, impatient):
    await site.open("/tokenize", {"prompt": "a" * 2**17}, {"connection": "close"})
    await until(lambda: any(link.transport.get_write_buffer_size() for link in site.connections))
    await until(lambda: not site.connections)


@pytest.mark.parametrize("kernel_bytes", [2**14, pytest.param(2**18, marks=COUNTS_BYTES)])
@serving()
async def test_a_slow_reader_gets_all(site, impatient, kernel_bytes):
    """The larger the kernel's buffer, the more rarely the transport's shrinks."""
    client = await site.connect()
    await until(lambda: site.connections)
    (link,) = site.connections
    link.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, kernel_bytes)
    left = int((await client.send("/tokenize", {"prompt": "a" * 2**18}).head()).headers["content-length"])
    for _ in range(40):
        left -= len(await client.reader.readexactly(2**13))
        await asyncio.sleep(connection.CHECK_SECONDS)
    await client.reader.readexactly(left)
    assert (await client.send("/health").reply()).status == 200


@COUNTS_BYTES
def test_bytes_that_wait_behind_tls_are_seen(tmp_path):
    write_certificate(tmp_path, "server")
    (ours := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(tmp_path / "server.crt", tmp_path / "server.key")
    theirs, writers = ssl.create_default_context(cafile=tmp_path / "server.crt"), asyncio.Queue()

    async def run():
        server = await asyncio.start_server(lambda _, writer: writers.put_nowait(writer), "127.0.0.1", 0, ssl=ours)
        reader, client = await asyncio.open_connection(*server.sockets[0].getsockname(), ssl=theirs)
        (writer := await writers.get()).write(bytes(2**25))
        await asyncio.sleep(0.1)
        assert holds_bytes(writer.transport)
        await reader.readexactly(2**25)
        await until(lambda: not holds_bytes(writer.transport))
        server.close(), client.transport.abort(), writer.transport.abort()

    uvloop.run(run())


@serving()
async def test_a_head_that_never_ends_is_given_up_but_a_request_that_waits_is_not(site, impatient, monkeypatch):
    site.rig.script = []
    waiting = await site.open("/v1/completions", {"prompt": "Hi"})
    request = await site.rig.submitted.get()
    monkeypatch.setattr(connection, "HEAD_SECONDS", 0.1)
    silent, unfinished = await site.connect(), await site.connect()
    unfinished.writer.write(b"GET /health HTTP/1.1\r\nname: val")
    assert await silent.reader.read() == await unfinished.reader.read() == b""
    site.rig.send(messages.Outputs([messages.Output(request.id, ANSWER, finish="stop")]))
    assert (await waiting.reply()).json["choices"][0]["text"] == "Yes"
