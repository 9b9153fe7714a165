"""Adapters, and a model that goes and comes, on every route."""

import asyncio
import gc
import threading
import weakref

import psutil
import pytest
from msgspec.structs import replace
from tokenizers import AddedToken, Tokenizer

from cypris import catalog
from cypris.errors import EngineDownError
from cypris.served_model import ServedModel
from cypris.text.sharing import build_like
from cypris_proto import engine_messages as messages
from cypris_proto.adapters import Adapter, AdapterDescription, AdapterSource
from tests.support.scripted_engine import byte_text, encode, frontend

CONTEXT = 100
BASE = byte_text()
OWN = byte_text("<|turn|>{{ messages[0].content }}<|done|>", ["<|turn|>", "<|done|>"], end="<|done|>", shift=7)
HI = [{"role": "user", "content": "Hi"}]
GENERATING = {
    "/v1/completions": {"prompt": "<|turn|>Hi<|done|>"},
    "/v1/chat/completions": {"messages": HI},
    "/v1/messages": {"messages": HI, "max_tokens": 9},
    "/v1/responses": {"input": "Hi", "store": False},
    "/api/v1/generate": {"prompt": "<|turn|>Hi<|done|>", "max_length": 9},
}
COUNTING = {
    "/v1/tokenize": ({"messages": HI}, "count"),
    "/v1/messages/count_tokens": ({"messages": HI}, "input_tokens"),
    "/v1/responses/input_tokens": ({"input": "Hi"}, "input_tokens"),
    "/api/extra/tokencount": ({"prompt": "<|turn|>Hi<|done|>"}, "value"),
}
ALL_ROUTES = GENERATING | {path: body for path, (body, _) in COUNTING.items()} | {"/v1/detokenize": {"tokens": [5]}}


def lora(adapter_id, name, text=None, key=""):
    return Adapter(adapter_id, AdapterSource("lora", name, f"/{name}"), AdapterDescription("", 0, text=text), key)


PLAIN, TUNED = lora(1, "plain"), lora(2, "tuned", OWN, "own")
SOFT = Adapter(3, AdapterSource("soft prompt", "soft", "/soft"), AdapterDescription("", 0, virtual_tokens=30))
WELCOME = messages.Welcome(["base"], "org/base", BASE, CONTEXT, 5, 0, [PLAIN, TUNED, SOFT], takes_adapters=True)


def with_frontend(test):
    async def run():
        async with frontend(WELCOME) as rig:
            rig.script = encode(BASE, "ok</s>")
            await test(rig)

    return lambda: asyncio.run(run())


async def listed(rig):
    return [card["id"] for card in (await rig.call("/v1/models"))[1]["data"]]


async def submission(rig, path="/v1/completions", **body):
    status, reply = await rig.call(path, {"prompt": "Hi"} | body)
    assert status == 200, reply
    return rig.submitted.get_nowait()


def sandboxes():
    return {child for child in psutil.Process().children() if child.cmdline()[-1:] == ["cypris.text.template_process"]}


@with_frontend
async def test_every_route_speaks_in_the_adapters_own_tokens(rig):
    rig.script, prompt = encode(OWN, "Grüße<|done|>"), encode(OWN, "<|turn|>Hi<|done|>")
    for path, body in GENERATING.items():
        status, reply = await rig.call(path, body | {"model": "tuned"})
        sent = rig.submitted.get_nowait()
        assert (status, sent.tokens, sent.adapter, sent.stop_tokens) == (200, prompt, 2, prompt[-1:]), path
        assert "'Grüße'" in str(reply) and reply.get("model", "tuned") == "tuned"
    for path, (body, field) in COUNTING.items():
        assert (await rig.call(path, body | {"model": "tuned"}))[1][field] == 4
        assert (await rig.call(path, body | {"model": "plain"}))[1] == (await rig.call(path, body))[1]
    assert (await rig.call("/v1/detokenize", {"model": "tuned", "tokens": prompt}))[1]["prompt"] == "<|turn|>Hi<|done|>"
    assert (await rig.call("/v1/detokenize", {"model": "plain", "tokens": prompt}))[0] == 400
    await rig.call("/v1/chat/completions", {"model": "tuned", "messages": [{"role": "user", "content": "<|done|>"}]})
    assert rig.submitted.get_nowait().tokens.count(prompt[-1]) == 1


@with_frontend
async def test_settings_are_lowered_in_the_adapters_own_tokens(rig):
    rig.script, (turn, done, x) = encode(OWN, "a;b<|done|>"), encode(OWN, "<|turn|><|done|>x")
    fields = {"banned_strings": ["x"], "logit_bias": {turn: 2}, "dry_multiplier": 1, "dry_sequence_breakers": ["x"]}
    sampling = (await submission(rig, model="tuned", guided_regex=".*", **fields)).sampling
    assert (sampling.banned_tokens, sampling.logit_bias) == ([x], {turn: 2})
    assert (sampling.dry.breakers, sampling.grammar.end_tokens) == ([x], [done])
    assert (await rig.call("/v1/completions", {"prompt": "Hi"} | fields))[0] == 400
    for search in (False, True):
        body = {"model": "tuned", "prompt": "Hi", "stop": ";", "logprobs": 1, "use_beam_search": search}
        (choice,) = (await rig.call("/v1/completions", body))[1]["choices"]
        assert (choice["text"], choice["logprobs"]["tokens"]) == ("a", ["a", ";"])
    assert [rig.submitted.get_nowait().adapter for _ in range(rig.submitted.qsize())] == [2] * 3


@with_frontend
async def test_cards_follow_the_engine_and_no_name_falls_back_to_the_base(rig):
    card = (await rig.call("/v1/models/soft"))[1]
    assert (card["root"], card["parent"], card["max_model_len"]) == ("/soft", "base", 70)
    await rig.tell(messages.AdapterRemoved(1), messages.AdapterAdded(lora(4, "tuned")), messages.AdapterRemoved(2))
    assert await listed(rig) == ["base", "tuned", "soft"]
    sent = await submission(rig, model="tuned")
    assert (sent.adapter, sent.tokens) == (4, encode(BASE, "Hi"))
    for path, body in ALL_ROUTES.items():
        assert (await rig.call(path, body | {"model": "plain"}))[0] == 404, path
    assert (await rig.call("/v1/models/plain"))[0] == 404


@with_frontend
async def test_the_model_stands_in_for_a_vendors_name_that_no_adapter_has_had(rig):
    for path, name in (("/v1/messages", "claude-x"), ("/v1/responses", "gpt-5")):
        body = GENERATING[path] | {"model": name}
        assert (await rig.call(path, body))[1]["model"] == "base"
        await rig.tell(messages.AdapterAdded(lora(4, name)))
        assert (await rig.call(path, body))[1]["model"] == name
        await rig.tell(messages.AdapterRemoved(4))
        assert (await rig.call(path, body))[0] == 404


@with_frontend
async def test_a_soft_prompt_uses_up_context(rig):
    assert (await submission(rig, model="soft", max_tokens=500)).max_tokens == 68
    cut = await submission(rig, model="soft", prompt="a" * 90, truncate_prompt_tokens=-1, max_tokens=5)
    assert len(cut.tokens) == 65
    status, reply = await rig.call("/v1/completions", {"model": "soft", "prompt": "a" * 70})
    assert (status, "context length is 70" in reply["error"]["message"]) == (400, True)


@with_frontend
async def test_kobold_chooses_a_soft_prompt_for_all_that_follows(rig):
    setting, generate = "/api/v1/config/soft_prompt", "/api/v1/generate"
    assert (await rig.call(f"{setting}s_list"))[1] == {"values": [{"value": "soft"}]}
    assert [(await rig.call(setting, {"value": name}, "PUT"))[0] for name in ("soft", "plain")] == [200, 400]
    assert (await rig.call(setting))[1] == {"value": "soft"}
    sent = await submission(rig, generate, prompt="a" * 90, max_length=10)
    assert (sent.adapter, len(sent.tokens)) == (3, 60)
    assert (await submission(rig, generate, model="aphrodite/base")).adapter == 0
    await rig.tell(messages.AdapterRemoved(3))
    assert "has been unloaded" in (await rig.call(generate, {"prompt": "Hi"}))[1]["detail"]["msg"]
    await rig.call(setting, {"value": ""}, "PUT")
    assert (await submission(rig, generate)).adapter == 0


@with_frontend
async def test_a_running_request_keeps_its_text(rig):
    rig.script = []
    reply = asyncio.create_task(rig.call("/v1/completions", {"model": "tuned", "prompt": "Hi"}))
    running = await rig.submitted.get()
    await rig.tell(messages.AdapterAdded(lora(4, "tuned", byte_text(shift=30), "other")))
    rig.script = encode(OWN, "still<|done|>")
    rig.play(running)
    assert (await reply)[1]["choices"][0]["text"] == "still"


@with_frontend
async def test_texts_are_built_once_off_the_loop_and_few_are_kept(rig):
    builders, build, before = [], ServedModel.with_text, sandboxes()

    async def count(*names):
        replies = await asyncio.gather(*(rig.call("/v1/tokenize", {"model": name, "prompt": "a"}) for name in names))
        assert {status for status, _ in replies} == {200}
        return len(builders)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(catalog, "KEPT_TEXTS", 2)
        patch.setattr(ServedModel, "with_text", lambda *given: builders.append(threading.get_ident()) or build(*given))
        news = [lora(4, "twin", OWN, "own"), lora(5, "b", OWN, "b"), lora(6, "c", OWN, "c")]
        await rig.tell(*map(messages.AdapterAdded, news))
        assert [await count("plain"), await count(*["tuned", "twin"] * 8)] == [0, 1]
        await rig.call("/v1/tokenize", {"model": "twin", "messages": HI})
        assert len(sandboxes() - before) == 1
        assert [await count(name) for name in ("b", "twin", "c", "tuned", "b", "c")] == [2, 2, 3, 3, 4, 5]
    assert sandboxes() <= before and threading.get_ident() not in builders


@with_frontend
async def test_the_model_goes_and_another_comes(rig):
    rig.script, before = [], sandboxes()
    open_one = asyncio.create_task(rig.call("/v1/chat/completions", {"model": "tuned", "messages": HI, "stream": True}))
    await rig.submitted.get()
    old = weakref.ref(rig.client.require_model().prompts)
    await rig.tell(messages.NoModel("it was unloaded"))
    assert "it was unloaded" in (await open_one)[1]
    for path, body in ALL_ROUTES.items():
        status, reply = await rig.call(path, body)
        assert (status, reply["error"]["message"]) == (503, "it was unloaded"), path
        assert ("type" in reply, "detail" in reply) == ("/messages" in path, "/api" in path)
    assert (await listed(rig), await rig.call("/metrics"), (await rig.call("/health"))[0]) == ([], (200, "up 1\n"), 503)
    gc.collect()
    assert sandboxes() <= before and old() is None

    change = asyncio.create_task(rig.client.administer(messages.UnloadModel()))
    rig.send(replace(WELCOME, model_names=["next"], text=OWN, adapters=[]))
    rig.send(done := messages.AdminDone((await rig.changes.get()).id))
    assert (await change, rig.client.require_catalog().names) == (done, ["next"])
    assert (await rig.call("/v1/tokenize", {"prompt": "Hi"}))[1]["tokens"] == encode(OWN, "Hi")

    change = asyncio.create_task(rig.client.administer(messages.UnloadModel()))
    await rig.changes.get()
    rig.send(messages.Goodbye("it crashed"))
    with pytest.raises(EngineDownError, match="it crashed"):
        await change


def test_a_tokenizer_around_a_shared_vocabulary_is_the_same_tokenizer(theirs):
    base = Tokenizer.from_str(theirs.backend_tokenizer.to_str())
    grown, definition = Tokenizer.from_str(base.to_str()), base.to_str()
    grown.add_tokens([AddedToken("<a>", lstrip=True, special=True), AddedToken("the cat", normalized=True), "the"])
    text = "Then the cat  <a> sat</s><|im_end|> on the 世界"
    for wanted in (base, grown, Tokenizer.from_buffer(OWN.tokenizer.definition)):
        built = build_like(wanted.to_str().encode(), base, definition.encode())
        assert (built.to_str(), built.encode(text).ids) == (wanted.to_str(), wanted.encode(text).ids)
    assert base.to_str() == definition
