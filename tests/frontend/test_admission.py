"""Health, drains, overload and keys, on every route that the application has."""

import asyncio
import re

import anthropic
import openai
import pytest
import uvloop

from cypris.errors import EngineDownError, OverloadedError
from cypris.http import body as bodies
from cypris.http import gate, room
from cypris.http.app import WORK_PATHS
from cypris.http.openapi.document import routes_of
from cypris_proto import engine_messages as messages
from tests.support.served_app import generating_bodies, served, serving, until

HI = [{"role": "user", "content": "Hi"}]
READINESS = ["/health", "/health/ready"]
PUBLIC = {*READINESS, "/health/live", "/version", "/metrics", "/.well-known/serviceinfo", "/"}
PAGE_FILE = re.compile(r"/playground/\w+\.(js|css|svg)")
NO_WORK = re.compile(r".*(tokenize|_tokens|tokencount|/abort|/check|/cancel|/load|load_lora_adapter)")


def raising(error, after=0):
    calls = []

    def require():
        calls.append(None)
        if len(calls) > after:
            raise error

    return require


async def statuses(site, paths, **more):
    return [(await site.call(path, **more)).status for path in paths]


@serving(api_keys=("key",))
async def test_a_frontend_is_live_whether_or_not_it_is_ready(site, monkeypatch):
    for method in ("GET", "HEAD"):
        assert await statuses(site, [*READINESS, "/health/live"], method=method) == [200, 200, 200]
    with monkeypatch.context() as patch:
        patch.setattr(site.rig.client, "require_ready", raising(EngineDownError("the workers make no progress")))
        assert await statuses(site, [*READINESS, "/health/live"]) == [503, 503, 200]
    await site.rig.tell(messages.NoModel("unloaded"))
    assert await statuses(site, [*READINESS, "/health/live"]) == [503, 503, 200]


@serving()
async def test_a_drain_refuses_new_work_and_lets_open_work_be_watched_and_ended(site):
    site.rig.script = site.rig.script[:1]
    running = await site.open("/v1/completions", {"prompt": "Hi"})
    request = await site.rig.submitted.get()
    site.app.state.draining = True
    for path, body in generating_bodies().items():
        reply = await site.call(path, body)
        assert (reply.status, reply.headers["connection"], reply.headers["retry-after"]) == (503, "close", "1")
    assert await statuses(site, [*READINESS, "/health/live", "/metrics"]) == [503, 503, 200, 200]
    assert (await site.call("/api/extra/abort", {"genkey": "a"})).status == 200
    site.rig.send(messages.Outputs([messages.Output(request.id, [5], finish="length")]))
    assert (await running.reply()).json["usage"]["completion_tokens"] == 2


@serving()
async def test_a_full_engine_refuses_work_before_its_body_comes_and_nothing_else(site, monkeypatch):
    monkeypatch.setattr(site.rig.client, "require_room", raising(OverloadedError("full", 7)))
    posted = {path for method, path in routes_of(site.app) if method == "POST"}
    assert {path for path in posted if not NO_WORK.fullmatch(path)} == WORK_PATHS
    for path in WORK_PATHS:
        reply = await site.call(path, b"", {"content-length": 100, "origin": "http://page"})
        assert (reply.status, reply.headers["retry-after"]) == (429, "7")
        assert reply.json["error"]["type"] == "rate_limit_error"
        assert ("detail" in reply.json, "type" in reply.json) == (path.startswith("/api"), path == "/v1/messages")
        assert "retry-after" in reply.headers["access-control-expose-headers"]
    for path in ("/tokenize", "/api/extra/tokencount", "/api/extra/abort"):
        assert (await site.call(path, {"prompt": "Hi"})).status == 200


@serving()
async def test_an_engine_that_fills_meanwhile_gets_no_request(site, monkeypatch):
    for path, body in generating_bodies().items():
        monkeypatch.setattr(site.rig.client, "require_room", raising(OverloadedError("full", 2), after=1))
        reply = await site.call(path, body | {"stream": True})
        assert (reply.status, reply.headers["retry-after"]) == (429, "2")
    assert site.rig.submitted.empty()


@serving()
async def test_the_sdks_know_overload_and_absence(site, monkeypatch):
    settings = {"api_key": "none", "max_retries": 0}
    async with (
        openai.AsyncOpenAI(base_url=f"{site.url}/v1", **settings) as ours,
        anthropic.AsyncAnthropic(base_url=site.url, **settings) as theirs,
    ):
        monkeypatch.setattr(site.rig.client, "require_room", raising(OverloadedError("full", 2)))
        with pytest.raises(openai.RateLimitError) as first:
            await ours.responses.create(model="m", input="Hi", stream=True)
        with pytest.raises(anthropic.RateLimitError) as second:
            await theirs.messages.create(model="m", messages=HI, max_tokens=9)
    for error in (first.value, second.value):
        assert error.request_id == error.response.headers["x-request-id"]
    monkeypatch.setattr(site.rig.client, "require_room", raising(EngineDownError("away")))
    reply = await site.call("/v1/messages", {"messages": HI})
    assert (reply.status, reply.headers["retry-after"]) == (503, "1")
    assert reply.json == {"type": "error", "error": {"type": "overloaded_error", "message": "away"}}


@serving()
async def test_the_room_for_requests_being_read_is_bounded_and_comes_back(site, monkeypatch):
    monkeypatch.setattr(room, "ROOM_BYTES", 8 * room.LEAST_SHARE)
    space = room.Room()
    monkeypatch.setattr(gate, "Room", lambda: space)

    async def status(padding=0):
        return (await site.call("/tokenize", b'{"prompt": "a"}' + b" " * padding)).status

    async def unfinished(size):
        taken = space.taken
        client = await site.open("/v1/completions", b" " * size, {"content-length": 2**20})
        await until(lambda: space.taken == taken + max(size, room.LEAST_SHARE))
        return client

    site.rig.script = []
    for _ in range(9):  # Those that wait for the engine take none.
        await site.open("/v1/completions", {"prompt": "Hi"})
        await site.rig.submitted.get()
    holders = [await unfinished(6 * room.LEAST_SHARE)]
    assert (await status(room.LEAST_SHARE), await status()) == (429, 200)
    await until(lambda: space.taken == 6 * room.LEAST_SHARE)
    holders += [await unfinished(1), await unfinished(1)]
    assert await status() == 429
    assert (await site.call("/api/extra/abort", {})).status == (await site.call("/health")).status == 200
    for holder in holders:
        holder.writer.close()
    await until(lambda: space.taken == 0)


@serving()
async def test_a_body_that_dribbles_loses_its_room(site, monkeypatch):
    monkeypatch.setattr(bodies, "BODY_SECONDS", 0.1)
    client = await site.open("/v1/completions", b" " * 2**20, {"content-length": 2**21})
    answer = asyncio.create_task(client.reply())
    await until(lambda: client.writer.write(b" ") or answer.done())
    assert (answer.result().status, answer.result().headers["connection"]) == (408, "close")


def spellings(path):
    yield from (path, f"{path}/", f"/{path}", f"{path}?/health", f"{path};/health", f"/%{ord(path[1]):x}{path[2:]}")
    yield from (f"/health/..{path}", f"/health%2F..{path}", f"http://host{path}")


@pytest.mark.parametrize("root", ["", "/llm", "/api", "/health"])
def test_every_route_needs_the_key_unless_it_is_public(root):
    async def walk():
        async with served(api_keys=("key",), root_path=root) as site:
            client, routes = await site.connect(), routes_of(site.app)

            async def status(method, path, **headers):
                return (await client.send(path, headers=headers, method=method).reply()).status

            private = {path for _, path in routes if path not in PUBLIC and not PAGE_FILE.fullmatch(path)}
            assert len(private) > 50
            for method, route in routes:
                path = re.sub(r"\{\w+\}", "health", route)
                if route not in private:
                    assert await status(method, path) == 200
                    continue
                for spelling in [*spellings(path), root + path]:
                    assert await status(method, spelling) == 401, (method, spelling)
                for other in ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE"):
                    assert await status(other, path, authorization="Bearer ke") == 401, (other, path)
                assert await status("OPTIONS", path) == 405
            assert await status("GET", f"{root}/v1/models", authorization="bearer key") == 200

    uvloop.run(walk())
