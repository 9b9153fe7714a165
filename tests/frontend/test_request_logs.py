"""Request ids, and what the log says of a request."""

import logging

import pytest

from cypris.errors import OverloadedError
from cypris.openai import wording
from cypris.text.prompt_builder import PromptBuilder
from cypris_proto import logs
from tests.support.scripted_engine import FAULT, encode
from tests.support.served_app import TEXT, generating_bodies, serving, until

SECRET = "".join(["xyzzy", "plugh"])  # A traceback shows source lines.
HI = {"prompt": "Hi"}
pytestmark = pytest.mark.usefixtures("loud")


@pytest.fixture
def loud(caplog, monkeypatch):
    caplog.set_level(logging.INFO, "cypris")
    monkeypatch.setattr(logs, "FLOOD_LINES", 10**9)


async def record_of(caplog, reply):
    def records():
        return [each for each in caplog.records if getattr(each, "request_id", "") == reply.headers["x-request-id"]]

    await until(records)
    assert records()[0].getMessage().startswith(reply.headers["x-request-id"])
    return records()[0]


def everything(caplog):
    return caplog.text + "".join(str(vars(record)) for record in caplog.records)


@serving()
async def test_a_reply_is_named_by_its_own_id_or_by_the_clients(site, caplog):
    for number, (path, body) in enumerate(generating_bodies().items()):
        reply = await site.call(path, body)
        record = await record_of(caplog, reply)
        assert (record.outcome, record.output_tokens) == ("finished", 4)
        assert path.startswith("/api") or reply.json["id"] == reply.headers["x-request-id"]
        named = await site.call(path, body, {"X-Request-Id": f"trace/{number}"})
        assert named.headers["x-request-id"] == f"trace/{number}" != (await record_of(caplog, named)).reply_id
        assert b"trace/" not in named.body
    twins = [await site.call("/v1/responses", {"input": "Hi"}, {"x-request-id": "same"}) for _ in range(2)]
    assert twins[0].json["id"] != twins[1].json["id"]


@serving()
async def test_an_id_that_could_mislead_is_replaced(site):
    for sent in ("a b", "a\tfinished", "a" * 129, "\N{LINE SEPARATOR}", '"', "%s", ""):
        assert (await site.call("/version", headers={"x-request-id": sent})).headers["x-request-id"].startswith("req-")


@serving(api_keys=("key",), root_path="/llm")
async def test_every_reply_has_an_id_and_refusals_are_logged_but_not_probes(site, caplog):
    key, preflight = {"x-api-key": "key"}, {"origin": "http://page", "access-control-request-method": "POST"}
    refusals = {
        400: await site.call("/v1/completions", {}, key),
        401: await site.call("/v1/models"),
        404: await site.call("/no%0Aforged", headers=key),
        405: await site.call("/v1/completions", headers=key),
        413: await site.call("/v1/messages", b"", key | {"content-length": 2**30}),
        431: await site.call("/version", headers={"cookie": "a" * 2**16}),
    }
    for status, reply in refusals.items():
        assert reply.status == (await record_of(caplog, reply)).status == status
    unreadable = await site.call("/", method="?")
    assert unreadable.status == (await record_of(caplog, unreadable)).status == 400
    assert not any("\n" in record.getMessage() for record in caplog.records)
    caplog.clear()
    site.app.state.draining = True
    quiet = [await site.call(path) for path in ("/health", "/metrics", "/", "/llm")]
    quiet.append(await site.call("/v1/completions", headers=preflight, method="OPTIONS"))
    assert [reply.status for reply in quiet] == [503, 200, 200, 307, 200]
    assert len({reply.headers["x-request-id"] for reply in quiet}) == 5 and not caplog.records


@serving()
async def test_a_flood_of_refusals_is_counted_and_hides_no_other_kind(site, caplog, monkeypatch):
    def refuse():
        raise OverloadedError("full", 1)

    async def lines(seconds, count, path="/v1/completions"):
        monkeypatch.setattr(logs, "FLOOD_SECONDS", seconds)
        caplog.clear()
        for _ in range(count):
            await site.call(path, HI)
        return caplog.messages

    monkeypatch.setattr(site.rig.client, "require_room", refuse)
    await lines(0, 1), await lines(0, 1, "/nothing")
    monkeypatch.setattr(logs, "FLOOD_LINES", 3)
    assert len(await lines(1000, 10)) == 2 and len(await lines(1000, 1, "/nothing")) == 1
    assert (await lines(0, 1))[0].endswith("got 429: 'full' (8 such lines were left out)")


@serving()
async def test_prompts_and_outputs_stay_out_of_the_log(site, caplog):
    for ending in ([1], [FAULT]):
        site.rig.script = encode(TEXT, SECRET) + ending
        for path, body in generating_bodies(SECRET).items():
            for stream in (False, True):
                record = await record_of(caplog, await site.call(f"{path}?q={SECRET}", body | {"stream": stream}))
                assert ("finished" if ending == [1] else "500") in record.getMessage()
    assert caplog.text.count("got 500: 'the model failed'") == 2 * len(generating_bodies())
    chat = generating_bodies()["/v1/chat/completions"]
    for quoted in (
        {"model": SECRET},
        {"tool_choice": {"name": SECRET}},
        {"tools": [{"name": "f"}], "function_call": {"name": SECRET}},
    ):
        reply = await site.call("/v1/chat/completions", chat | quoted)
        assert SECRET in reply.json["error"]["message"] and await record_of(caplog, reply)
    assert SECRET not in everything(caplog)


@serving()
async def test_a_fault_is_logged_with_its_frames_and_without_its_text(site, caplog, monkeypatch):
    def stumble(*_, **__):
        try:
            {}[SECRET]
        except KeyError as error:
            raise ValueError(SECRET) from error

    monkeypatch.setattr(wording.CompletionWording, "chunks", stumble)
    client = await site.open("/v1/completions", HI | {"stream": True})
    head = await client.head()
    assert await client.reader.read() == b""  # The stream lacks its end, so no client takes it for whole.
    monkeypatch.setattr(PromptBuilder, "from_text", stumble)
    reply = await site.call("/v1/completions", HI)
    assert (reply.status, reply.json["error"]["type"]) == (500, "server_error")
    faults = [record for record in caplog.records if hasattr(record, "exception")]
    assert [record.request_id for record in faults] == [each.headers["x-request-id"] for each in (head, reply)]
    assert all(word in faults[1].exception for word in ("in stumble", "KeyError", "ValueError"))
    assert SECRET not in everything(caplog)
    caplog.set_level(logging.DEBUG, "cypris")
    await site.call("/v1/completions", HI)
    assert f"ValueError: {SECRET}" in caplog.text
