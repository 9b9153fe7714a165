"""The stated limits on a request's size, on every route that they apply to."""

import asyncio
import gc
import json
import random
import time

import pytest

from cypris.bodies import shape
from cypris.bodies.fields import LONGEST_STOP, MOST_STOPS
from cypris.errors import BadRequestError
from cypris.generation.request import MOST_CHOICES
from cypris.http.app import WORK_PATHS
from cypris.http.body import MOST_BODY_BYTES
from cypris.http.openapi.document import routes_of
from cypris.http.tracing import MOST_HEAD_BYTES
from tests.support.served_app import generating_bodies, serving

BODIES = generating_bodies()
ADMIN = {"x-api-key": "admin"}
CHAT, COMPLETION = "/v1/chat/completions", "/v1/completions"
TURN = {"role": "user", "content": "a"}


def random_value(rng, depth):
    def text():
        return "".join(rng.choices('"\\[]{},é\n', k=rng.randrange(5)))

    inner = [random_value(rng, depth - 1) for _ in range(rng.randrange(4) if depth else 0)]
    return rng.choice([text(), 1, inner, inner, {text(): value for value in inner}])


def measure(value):
    """Its depth, its containers and its strings."""
    if not isinstance(value, dict | list):
        return 0, 0, isinstance(value, str)
    inner = list(map(measure, [*value, *value.values()] if isinstance(value, dict) else value))
    depths, containers, strings = zip((0, 0, 0), *inner, strict=True)
    return 1 + max(depths), 1 + sum(containers), sum(strings)


def test_json_is_measured_exactly_wherever_its_pieces_end(monkeypatch):
    rng = random.Random(0)
    for _ in range(300):
        raw = json.dumps(value := ["ends in \\", random_value(rng, 5)], ensure_ascii=False).encode()
        monkeypatch.setattr(shape, "_PIECE_BYTES", rng.randint(1, 9))
        limits = dict(zip(("DEEPEST", "MOST_CONTAINERS", "MOST_STRINGS"), measure(value), strict=True))
        for name, most in limits.items():
            monkeypatch.setattr(shape, name, most)
        shape.check_shape(raw)
        monkeypatch.setattr(shape, name := rng.choice(list(limits)), limits[name] - 1)
        with pytest.raises(BadRequestError):
            shape.check_shape(raw)


@serving(admin_key="admin")
async def test_every_route_that_reads_a_body_limits_its_size_and_depth(site):
    paths = {(method, path) for method, path in routes_of(site.app) if method in ("POST", "PUT") and "{" not in path}
    assert {path for _, path in paths} > WORK_PATHS
    deep = b'{"a":' + b"[" * shape.DEEPEST + b"]" * shape.DEEPEST + b"}"
    for method, path in paths:
        announced = ADMIN | {"content-length": MOST_BODY_BYTES + 1, "expect": "100-continue"}
        assert (await site.call(path, b"", announced, method)).status == 413, path
        reply = await site.call(path, deep, ADMIN, method)
        assert (reply.status, "nested" in reply.json["error"]["message"]) == (400, True), path
    assert (await site.call("/tokenize", deep.replace(b"[]", b"1").replace(b"{", b'{"prompt":"a",'))).status == 200


@pytest.mark.parametrize("chunked", [False, True])
@serving()
async def test_a_client_that_sends_all_before_it_reads_gets_its_refusal(site, chunked):
    size = MOST_BODY_BYTES + 2**22
    framing = {"content-length": None, "transfer-encoding": "chunked"} if chunked else {}
    body = b"%x\r\n%b\r\n0\r\n\r\n" % (size, bytes(size)) if chunked else bytes(size)
    client = await site.open(COMPLETION, body, framing | {"connection": "close"})
    await client.writer.drain()
    assert (await client.reply()).status == 413


@pytest.mark.parametrize(
    "start",
    [b"GET /", b"GET / HTTP/1.1\r\na: ", b"POST /tokenize HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n0\r\na: "],
)
@serving()
async def test_an_endless_head_or_trailer_is_cut_off(site, start):
    (client := await site.connect()).writer.write(start)
    assert (await site.call("/health")).status == 200  # By now the server has read the start.
    client.writer.write(b"a" * (MOST_HEAD_BYTES + 1))
    assert (await client.reply()).status == 431


@serving()
async def test_what_multiplies_work_is_refused_before_the_engine_hears_of_it(site):
    stops, kobold = ["a"] * (MOST_STOPS + 1), "/api/v1/generate"
    cases = [(path, "stop", value) for path in BODIES for value in (stops, ["a" * (LONGEST_STOP + 1)])]
    cases = [(path, "stop_sequences" if path == "/v1/messages" else name, value) for path, name, value in cases]
    cases += [(path, "stop_token_ids", [5] * len(stops)) for path in BODIES] + [(kobold, "stop_sequence", stops)]
    cases += [(path, name, MOST_CHOICES + 1) for path in (COMPLETION, CHAT, kobold) for name in ("n", "best_of")]
    cases += [(path, name, 6) for path in (COMPLETION, CHAT) for name in ("logprobs", "prompt_logprobs")]
    cases += [(COMPLETION, "prompt", ["a"] * (MOST_CHOICES + 1)), (COMPLETION, "guided_json", "{}" + " " * 2**21)]
    for path, name, value in cases:
        reply = await site.call(path, BODIES[path] | {name: value})
        assert (reply.status, reply.json["error"]["message"].startswith(name)) == (400, True), (path, name, reply)
    assert (await site.call(COMPLETION, {"prompt": ["a"] * 64, "n": 33})).json["error"]["param"] == "n"
    assert site.rig.submitted.empty()


def with_tools(count, parameters):
    schema = {"type": "object", "properties": {f"p{number}": {"type": "string"} for number in range(parameters)}}
    return {"messages": [TURN], "tools": [{"name": f"f{number}", "parameters": schema} for number in range(count)]}


def with_arguments(text):
    return {"messages": [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": text}}]}]}


HUGE = {
    "text": (COMPLETION, lambda: {"prompt": "word " * 400_000}),
    "token ids": (COMPLETION, lambda: {"prompt": [99] * 4_000_000}),
    "too many token ids": (COMPLETION, lambda: {"prompt": [9] * 8_000_000}),
    "messages": (CHAT, lambda: {"messages": [TURN] * 50_000}),
    "a million messages": (CHAT, lambda: {"messages": [{"role": "u"}] * 10**6}),
    "five million lists": (CHAT, lambda: {"messages": [TURN], "unknown": [[]] * 5_000_000}),
    "the same in a string": (CHAT, lambda: with_arguments('{"a":[' + "[]," * 5_000_000 + "[]]}")),
    "numbers in a message": (CHAT, lambda: {"messages": [TURN | {"unknown": [0.1] * 4_000_000}]}),
    "tools": (CHAT, lambda: with_tools(1024, 50)),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", HUGE)
@serving()
async def test_a_huge_prompt_does_not_stall_the_loop(site, kind, request):
    """Time on the processor, unlike that on the clock, does not depend on what else the machine does."""
    path, make = HUGE[kind]
    gc.freeze()  # As in a frontend's process.
    request.addfinalizer(gc.unfreeze)
    client = await site.open(path, json.dumps(make(), separators=(",", ":")).encode())
    answer, longest = asyncio.create_task(client.reply()), 0.0
    while not answer.done():
        before = time.process_time()
        await asyncio.sleep(0.001)
        longest = max(longest, time.process_time() - before)
    assert (answer.result().status, longest < 0.4) == (400, True), longest
