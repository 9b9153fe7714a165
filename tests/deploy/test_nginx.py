"""deploy/nginx in front of stand-ins, for what real frontends cannot be made to do cheaply or on cue."""

import asyncio
import contextlib
import json
import re
import resource
import shutil
import subprocess

import pytest

from cypris.http.body import MOST_BODY_BYTES_WITH_IMAGES
from deploy.cluster.plan import find_programs
from tests.deploy.tools import DEPLOY, run
from tests.support.server import eventually, free_port

pytestmark = pytest.mark.cluster


def nginx_in(folder):
    return [*find_programs("nginx"), "-p", folder, "-e", "stderr", "-c", folder / "nginx.conf"]


def test_the_files_for_compose_are_valid(tmp_path):
    shutil.copytree(DEPLOY / "nginx", tmp_path, dirs_exist_ok=True)
    (tmp_path / "listen.conf").write_text(
        (DEPLOY / "nginx/listen.conf").read_text().replace("2242", f"127.0.0.1:{free_port()}")
    )
    version = subprocess.run([*find_programs("nginx"), "-v"], capture_output=True, text=True).stderr
    if tuple(map(int, re.findall(r"\d+", version)[:3])) < (1, 27, 3):
        text = re.sub(r"(?m)^resolver .*", "", (tmp_path / "frontends.conf").read_text())
        (tmp_path / "frontends.conf").write_text(text.replace("frontend:2242 resolve", "127.0.0.1:2242"))
    run(*nginx_in(tmp_path), "-t")


@contextlib.asynccontextmanager
async def balanced(folder, handle):
    """Two stand-ins and a dead frontend. Yields a function that posts, and returns the status and the reader."""
    servers = [await asyncio.start_server(handle, "127.0.0.1", 0, backlog=4096) for _ in range(2)]
    port, ports = free_port(), [free_port(), *(server.sockets[0].getsockname()[1] for server in servers)]
    shutil.copy(DEPLOY / "nginx/nginx.conf", folder)
    (folder / "listen.conf").write_text(f"listen 127.0.0.1:{port} backlog=4096;")
    (folder / "frontends.conf").write_text("".join(f"server 127.0.0.1:{each} max_fails=0;" for each in ports))
    writers = []

    async def post(length=2, body=b"{}"):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writers.append(writer)
        writer.write(b"POST /v1/completions HTTP/1.1\r\nHost: h\r\nContent-Length: %d\r\n\r\n%b" % (length, body))
        return int((await reader.readuntil(b"\r\n\r\n")).split()[1]), reader

    with subprocess.Popen(nginx_in(folder), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as nginx:
        try:
            eventually((folder / "nginx.pid").exists)
            yield post
        finally:
            nginx.terminate()
            for each in (*writers, *servers):
                each.close()


def test_a_request_that_has_begun_is_not_repeated(tmp_path):
    begun = []

    async def die(reader, writer):
        begun.append(await reader.readuntil(b"{}"))
        writer.close()

    async def scenario():
        async with balanced(tmp_path, die) as post:
            for count in range(1, 7):
                status, reader = await post()
                assert (status, len(begun)) == (502, count)
                assert json.loads(await reader.readuntil(b"}}"))["error"]["type"] == "server_error"

    asyncio.run(scenario())


def test_the_largest_body_of_a_frontend_passes_and_no_larger(tmp_path):
    most = MOST_BODY_BYTES_WITH_IMAGES

    async def swallow(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        await reader.readexactly(most)
        writer.write(b"HTTP/1.1 204 No Content\r\n\r\n")
        writer.close()

    async def scenario():
        async with balanced(tmp_path, swallow) as post:
            assert (await post(most, bytes(most)))[0] == 204
            status, reader = await post(most + 1)
            assert (
                status == 413 and f"{most >> 20} MiB" in json.loads(await reader.readuntil(b"}}"))["error"]["message"]
            )

    asyncio.run(scenario())


def test_thousands_of_open_streams_each_get_their_first_event(tmp_path):
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 2**14), hard))

    open_ones = []

    async def begin(reader, writer):
        await reader.readuntil(b"{}")
        writer.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n9\r\ndata: 1\n\n\r\n")
        open_ones.append(writer)

    async def scenario():
        async with balanced(tmp_path, begin) as post, asyncio.timeout(60):
            for _ in range(30):
                for status, reader in await asyncio.gather(*(post() for _ in range(100))):
                    assert status == 200 and await reader.readuntil(b"data: 1\n\n")
            assert len(open_ones) == 3000 and not any(writer.is_closing() for writer in open_ones)
            for writer in open_ones:
                writer.close()

    asyncio.run(scenario())
