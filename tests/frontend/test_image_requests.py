"""Images on every route, through the real decoding process, up to a scripted engine."""

import asyncio

import numpy as np
import psutil
import pytest
from aiohttp import web
from msgspec.structs import replace
from PIL import Image

from cypris.images import holds, loader, processing
from cypris.sandbox import Sandbox
from cypris_proto import engine_messages as messages
from cypris_proto.description import Abilities
from cypris_proto.images import ImageInterface
from cypris_proto.pooling import PoolingInterface
from tests.support.image_files import chat_parts, data_url, in_base64, message_blocks, mock_host, response_parts, saved
from tests.support.scripted_engine import FAULT, byte_text, encode, frontend

TEXT = byte_text("{% for turn in messages %}[{{ turn.role }}]{{ turn.content }}{% endfor %}", ["<image>"])
FEATURES, CHAT = 4, "/v1/chat/completions"
VISION = {"model_type": "clip_vision_model", "image_size": 16, "patch_size": 8}
PROCESSOR = {"size": {"shortest_edge": 16}, "crop_size": 16, "do_normalize": False}
INTERFACE = ImageInterface("llava", {"vision_config": VISION}, PROCESSOR, {}, "float32", FEATURES, most_images=3)
WELCOME = messages.Welcome(["m"], "m", TEXT, 2000, 5, 0, abilities=Abilities(images=INTERFACE))
RED, GREEN, BLUE = (Image.new("RGB", (20, 20), colour) for colour in ("red", "lime", "blue"))


def asking(content):
    return [{"role": "user", "content": content}]


BODIES = {
    CHAT: lambda *parts: {"messages": asking(chat_parts(*parts))},
    "/v1/messages": lambda *parts: {"messages": asking(message_blocks(*parts))},
    "/v1/responses": lambda *parts: {"input": asking(response_parts(*parts))},
}
COUNTERS = {"/v1/tokenize": "count", "/v1/messages/count_tokens": "input_tokens"}
COUNTERS["/v1/responses/input_tokens"] = "input_tokens"


@pytest.fixture(scope="module")
def shared():
    """One frontend for most, since its process imports transformers."""

    async def live(started, ended):
        async with frontend(WELCOME, ["127.0.0.1"]) as rig:
            started.set_result(rig)
            await ended.wait()

    with asyncio.Runner() as runner:
        loop = runner.get_loop()
        life = loop.create_task(live(started := loop.create_future(), ended := asyncio.Event()))
        yield runner, loop.run_until_complete(started)
        ended.set()
        loop.run_until_complete(life)


def with_frontend(test):
    async def run(rig, monkeypatch):
        rig.script, rig.holds, rig.submitted = encode(TEXT, "ok</s>"), 0, asyncio.Queue()
        await asyncio.wait_for(test(rig, monkeypatch), 100)
        await rig.tell()
        assert not rig.held

    def run_in_loop(shared, monkeypatch):
        runner, rig = shared
        runner.run(run(rig, monkeypatch))

    return run_in_loop


async def submitted(rig, path, body):
    status, reply = await rig.call(path, body)
    assert status == 200, reply
    return rig.submitted.get_nowait()


async def refusal(rig, path, body):
    status, reply = await rig.call(path, body)
    assert status == 400, reply
    return reply["error"]["message"]


async def left_open(rig, *parts):
    """The call's task, and its request."""
    rig.script = []
    call = asyncio.create_task(rig.call(CHAT, BODIES[CHAT](*parts)))
    return call, await rig.submitted.get()


async def digests(rig, *images):
    return [use.digest for use in (await submitted(rig, CHAT, BODIES[CHAT](*images))).images]


def used(request):
    return [use.digest for use in request.images]


@with_frontend
async def test_the_dialects_give_one_prompt_and_count_it(rig, _):
    parts = ("Is", RED, "like", BLUE, RED, "? <image>")
    first, *others = [await submitted(rig, path, body(*parts)) for path, body in BODIES.items()]
    assert all((each.tokens, each.images) == (first.tokens, first.images) for each in others)
    red, blue, red_again = used(first)
    assert red == red_again != blue and rig.holds == 2 * len(BODIES)
    assert first.tokens.count(*encode(TEXT, "<image>")) == 3 * FEATURES
    for (path, name), body in zip(COUNTERS.items(), BODIES.values(), strict=True):
        assert (await rig.call(path, body(*parts)))[1][name] == len(first.tokens)
    assert rig.holds == 2 * len(BODIES)


@with_frontend
async def test_the_engine_gets_the_pixels_until_the_client_leaves(rig, _):
    call, request = await left_open(rig, GREEN)
    pixels = rig.held[request.images[0].digest].arrays["pixel_values"]
    assert np.frombuffer(pixels.data, np.float32).reshape(3, -1).mean(1).tolist() == [0, 1, 0]
    rig.hang_up()
    await call


@with_frontend
async def test_all_of_a_generations_requests_share_one_hold(rig, _):
    rig.instead = encode(TEXT, "h")[0]
    ways = ({"n": 3}, {"best_of": 3}, {"use_beam_search": True, "n": 2, "max_tokens": 2}, {"banned_strings": ["ok"]})
    for count, fields in enumerate(ways, 1):
        assert (await rig.call(CHAT, BODIES[CHAT](RED) | fields))[0] == 200
        requests = [rig.submitted.get_nowait() for _ in range(rig.submitted.qsize())]
        assert len(requests) > 1 and all(request.images for request in requests) and rig.holds == count
    rig.script = [FAULT]
    assert (await rig.call(CHAT, BODIES[CHAT](RED)))[0] == 500


@with_frontend
async def test_an_image_stays_while_another_generation_has_it(rig, _):
    call, request = await left_open(rig, RED)
    rig.script = encode(TEXT, "ok</s>")
    await digests(rig, RED, BLUE)
    await rig.tell()
    assert list(rig.held) == used(request) and rig.holds == 2
    rig.play(request)
    await call


@with_frontend
async def test_a_restarted_engine_gets_the_images_again(rig, _):
    call, request = await left_open(rig, RED, BLUE)
    await rig.tell(messages.Restarting("a worker died"))
    await rig.tell()
    assert not rig.held
    rig.script = encode(TEXT, "ok</s>")
    await rig.tell(WELCOME)
    assert (await call)[1]["choices"][0]["message"]["content"] == "ok"
    assert (used(rig.submitted.get_nowait()), rig.holds) == (used(request), 4)


@with_frontend
async def test_images_wait_for_room_and_text_does_not(rig, monkeypatch):
    monkeypatch.setattr(holds, "MOST_HELD_BYTES", 1)
    first, request = await left_open(rig, RED)
    rig.script = encode(TEXT, "ok</s>")
    second, third = (asyncio.create_task(rig.call(CHAT, BODIES[CHAT](image))) for image in (BLUE, GREEN))
    await asyncio.sleep(0.2)
    rig.hang_up()
    await third
    assert not (await submitted(rig, CHAT, BODIES[CHAT]("Hi"))).images and not second.done()
    rig.play(request)
    assert [(await call)[0] for call in (first, second)] == [200, 200] and rig.holds == 2
    monkeypatch.setattr(loader, "MOST_REQUEST_BYTES", 4000)
    assert "content[2]: with it, the request's processed" in await refusal(rig, CHAT, BODIES[CHAT](RED, RED, BLUE))


@with_frontend
async def test_the_cache_is_bounded_and_goes_by_content_salt_and_detail(rig, monkeypatch):
    jobs, exchange = [], Sandbox.exchange
    monkeypatch.setattr(Sandbox, "exchange", lambda *given: jobs.append(given[2]) or exchange(*given))
    monkeypatch.setattr(processing, "MOST_CACHED_BYTES", 7000)  # Two.
    one, two, three = (Image.effect_noise((600, 20), 90) for _ in range(3))
    for image in (one, two, one, three, one, two):
        await digests(rig, image)
    assert len(list(filter(None, jobs))) == 4
    (plain,) = await digests(rig, one)
    assert await digests(rig, saved(one, "BMP")) == [plain]
    assert used(await submitted(rig, CHAT, BODIES[CHAT](one) | {"cache_salt": "mine"})) != [plain]
    assert used(await submitted(rig, CHAT, {"messages": asking(chat_parts(one, detail="low"))})) != [plain]


@with_frontend
async def test_results_of_tools_and_stored_responses_keep_their_images(rig, _):
    red, blue = await digests(rig, RED, BLUE)
    result = {"type": "tool_result", "tool_use_id": "1", "is_error": True, "content": message_blocks("Shot", RED)}
    output = {"type": "function_call_output", "call_id": "1", "output": response_parts("Shot", RED)}
    for path, body in {
        CHAT: {"messages": [*asking("Look"), {"role": "tool", "content": chat_parts("Shot", RED)}]},
        "/v1/messages": {"messages": asking([result])},
        "/v1/responses": {"input": [output]},
    }.items():
        assert used(await submitted(rig, path, body)) == [red]
    earlier = (await rig.call("/v1/responses", BODIES["/v1/responses"](RED)))[1]["id"]
    rig.submitted.get_nowait()
    body = BODIES["/v1/responses"](BLUE) | {"previous_response_id": earlier}
    assert used(await submitted(rig, "/v1/responses", body)) == [red, blue]


@with_frontend
async def test_truncation_leaves_images_whole(rig, _):
    body = BODIES[CHAT](RED, "and", BLUE)
    whole = await submitted(rig, CHAT, body)
    first, second = whole.images
    cut = await submitted(rig, CHAT, body | {"truncate_prompt_tokens": len(whole.tokens) - first.start - 1})
    assert (cut.tokens, cut.images) == (whole.tokens[first.end :], [second.moved(-first.end)])
    story = {"images": [in_base64(RED)], "memory": "M", "prompt": "abcdefgh", "max_length": 2, "max_context_length": 11}
    kobold = await submitted(rig, "/api/v1/generate", story)
    assert kobold.tokens == encode(TEXT, "<image>" * FEATURES + "\nMfgh") and used(kobold) == [first.digest]


@with_frontend
async def test_remote_images_equal_their_data_urls(rig, monkeypatch):
    async def answer(request):
        return web.Response(body=saved(RED), content_type="text/plain")

    wanted = await digests(rig, RED)
    async with mock_host(answer) as port:
        url = f"http://127.0.0.1:{port}/red"
        for path, part in {
            CHAT: {"type": "image_url", "image_url": url},
            "/v1/messages": {"type": "image", "source": {"type": "url", "url": url}},
        }.items():
            assert used(await submitted(rig, path, {"messages": asking([part])})) == wanted
        monkeypatch.setattr(loader.AllowedHosts, "__bool__", lambda _: False)
        body = {"input": asking([{"type": "input_image", "image_url": url}])}
        assert "input[0].content[0]: remote images are off" in await refusal(rig, "/v1/responses", body)


@with_frontend
async def test_only_so_many_requests_have_remote_files_in_memory(rig, monkeypatch):
    asked, release = asyncio.Queue(), asyncio.Event()

    async def answer(request):
        asked.put_nowait(request.path)
        await release.wait()
        return web.Response(body=saved(RED))

    monkeypatch.setattr(rig.client.images(rig.client.require_model()), "_fetched", asyncio.Semaphore(1))
    async with mock_host(answer) as port:
        body = {"messages": asking([{"type": "image_url", "image_url": f"http://127.0.0.1:{port}/red"}])}
        calls = asyncio.gather(rig.call(CHAT, body), rig.call(CHAT, body))
        await asked.get()
        assert await digests(rig, BLUE) and asked.empty()
        release.set()
        assert [status for status, _ in await calls] == [200, 200]


@with_frontend
async def test_a_bad_image_is_named_and_not_quoted(rig, _):
    for (path, body), field in zip(BODIES.items(), ("messages", "messages", "input"), strict=True):
        problem = await refusal(rig, path, body("a", RED, saved(BLUE)[:60]))
        assert problem == f"{field}[0].content[2]: the image's file is cut short or damaged"
        assert (await refusal(rig, path, body(*[RED] * 4))).startswith(
            f"{field}: 4 images are more than the limit of 3"
        )
    for part, problem in [
        ({"image_url": {"url": "file:secret.png"}}, "needs a data URL"),
        ({"image_url": {"url": "data:;base64,secret!"}}, "not valid base64"),
        ({"image_url": {"url": data_url(Image.new("L", (999, 1)))}}, "999x1 pixels"),
        ({"image_url": {"url": data_url(RED), "detail": ["secret"]}}, "detail must be"),
        ({"file_id": "secret"}, "no stored files"),
        ({"image_url": 5}, "needs an image_url"),
    ]:
        message = await refusal(rig, CHAT, {"messages": asking([{"type": "image_url"} | part])})
        assert message.startswith("messages[0].content[0]: ") and problem in message and "secret" not in message
    assert not rig.holds


@with_frontend
async def test_a_body_may_be_larger_than_for_text(rig, _):
    assert await digests(rig, saved(RED) + bytes(13 * 2**20)) == await digests(rig, RED)


def decoders():
    children = psutil.Process().children()
    return [child for child in children if child.cmdline()[-1:] == ["cypris.images.decoding_process"]]


@pytest.mark.slow
@with_frontend
async def test_holds_and_processes_go_with_the_model(rig, _):
    call, _ = await left_open(rig, RED)
    old = decoders()
    await rig.tell(messages.NoModel("it was unloaded"), WELCOME)
    assert (await call)[0] == 503
    await rig.tell()
    assert not rig.held
    rig.script = encode(TEXT, "ok</s>")
    await digests(rig, RED)
    assert rig.holds == 2 and not set(old) & set(decoders())


@pytest.mark.parametrize(
    ("abilities", "problem"),
    [
        (Abilities(why_no_images="the tower was left out"), "the tower was left out"),
        (Abilities(False, PoolingInterface("embed", 8, True, False)), "does not generate; use /v1/embeddings"),
        (Abilities(False, PoolingInterface("score", 1, True, False)), "does not generate; use /v1/rerank"),
    ],
)
def test_a_model_says_what_it_cannot_do(abilities, problem):
    images = [] if abilities.pooling else [RED]
    bodies = {path: body("Hi", *images) for path, body in BODIES.items()}
    bodies["/api/v1/generate"] = {"prompt": "Hi", "images": list(map(in_base64, images))}
    bodies |= {} if images else {"/v1/completions": {"prompt": "Hi"}}

    async def run():
        before = decoders()
        async with frontend(replace(WELCOME, abilities=abilities, text=byte_text(None))) as rig:
            assert all([problem in await refusal(rig, path, body) for path, body in bodies.items()])
            assert decoders() == before

    asyncio.run(run())
