"""Several engines as one: routing, joining and leaving, and what they all have to know."""

import asyncio
import random
import socket

import pytest
from msgspec.structs import replace
from prometheus_client.parser import text_string_to_metric_families

from cypris.errors import OverloadedError
from cypris.replicas import discovery, marks, records
from cypris_proto import engine_messages as messages
from cypris_proto.config import EngineConfig, ModelConfig, ParallelConfig
from cypris_proto.images import ImageUse
from cypris_proto.launch import Endpoint
from cypris_proto.sampling import Sampling
from tests.support.mock_replicas import WELCOME, begun, complete, load, until, with_engines
from tests.support.server import free_port

SYSTEM = "You are a helpful assistant. " * 40


async def served_by(rig, engines, *prompt, **fields):
    call, engine = await begun(rig, engines, *prompt, **{"max_tokens": 1} | fields)
    assert isinstance(await call, str)
    return engine


async def heard(rig):
    """Returns when the frontend has had a `Status` that is newer than this call from each."""
    for _ in range(2):
        known = {each: each.status for each in rig.client._fleet.connected}
        await until(lambda known=known: all(each.status is not status for each, status in known.items()))
        await rig.client.metrics()


def hold(engines, is_held=True):
    for engine in engines:
        engine.is_held = is_held


async def names(rig):
    return [card["id"] for card in (await rig.call("/v1/models"))[1].get("data", [])]


@pytest.mark.parametrize("seed", range(4))
def test_marks_find_the_turn_before_and_only_under_the_same_salts(seed):
    rng = random.Random(seed)
    tokens = rng.choices(range(50000), k=rng.randrange(100, 10 ** (seed + 3)))
    first, known = messages.TokenRequest(0, tokens, len(tokens), 1, Sampling()), marks.KnownMarks()
    known.add(left := marks.marks_of(first, "").left)
    seen = min(len(tokens), marks.LONGEST * marks.BLOCK)

    def shared(more, adapter="", **changes):
        later = replace(first, tokens=tokens[:-5] + [7] * more, **changes)
        return known.shared_tokens(marks.marks_of(later, adapter))

    assert len(left) <= 17 and seen - 3 * marks.BLOCK < shared(300) <= seen
    assert shared(20000) >= seen * 0.8 - marks.BLOCK
    assert shared(300, "tuned") == shared(300, cache_salt="x") == shared(300, images=[ImageUse(b"1234", [(3, 5)])]) == 0


@with_engines(3)
async def test_a_chats_next_turn_finds_its_replica_through_any_frontend(cluster):
    engines, one, two = cluster.start(), await cluster.frontend(), await cluster.frontend()
    hold(engines)
    chats = [SYSTEM + f"I am user {number}. " * 6 for number in range(24)]
    opened = [await begun(one, engines, chat, max_tokens=1) for chat in chats]
    assert min(len(engine.running) for engine in engines) >= 3  # In spite of the prompt that they share.
    hold(engines, False)
    await asyncio.gather(*(call for call, _ in opened))
    await heard(two)
    assert [await served_by(two, engines, chat + "And then?" * 30) for chat in chats] == [each for _, each in opened]


@with_engines(2)
async def test_load_counts_other_frontends_and_siblings_stay_together_while_rows_last(cluster):
    engines, one, two = cluster.start(rows=16), await cluster.frontend(), await cluster.frontend()
    hold(engines)
    many, busy = await begun(one, engines, n=12)
    await heard(two)
    others = [await begun(two, engines, str(number)) for number in range(10)]
    assert len(busy.running) == 12 and busy not in [engine for _, engine in others]
    most = asyncio.create_task(complete(two, SYSTEM, n=100))
    await until(lambda: sum(len(engine.running) for engine in engines) == 122)
    assert min(len(engine.running) for engine in engines) >= 40
    hold(engines, False)
    await asyncio.gather(many, most, *(call for call, _ in others))
    await served_by(one, engines, use_beam_search=True, n=4, temperature=0, max_tokens=6)
    assert sorted(sum(bool(spec.part) for spec in engine.submitted) for engine in engines) == [0, 21]


@with_engines(3)
async def test_draining_and_stalled_replicas_are_the_last_resort(cluster):
    engines, rig = cluster.start(), await cluster.frontend()
    draining, stalled, healthy = engines
    draining.status, stalled.status = messages.Status(draining=True), messages.Status(stalled=True)
    await heard(rig)
    assert {await served_by(rig, engines, str(number)) for number in range(8)} == {healthy}
    healthy.status = stalled.status
    await heard(rig)
    assert (await served_by(rig, engines), (await rig.call("/health"))[0]) == (draining, 200)
    draining.status = stalled.status
    await heard(rig)
    assert (await rig.call("/health"))[0] == 503


@with_engines(2)
async def test_clients_are_refused_once_every_queue_is_full_and_resubmissions_are_not(cluster):
    engines, rig = cluster.start(rows=2, most_waiting=3), await cluster.frontend()
    hold(engines)
    calls = [(await begun(rig, engines, SYSTEM))[0] for _ in range(10)]
    assert [len(engine.running) for engine in engines] == [5, 5]
    with pytest.raises(OverloadedError, match="6 requests are waiting") as refusal:
        rig.client.require_room()
    assert 1 <= refusal.value.retry_seconds <= 30
    engines[0].kill()
    await until(lambda: len(engines[1].running) == 10)
    hold(engines, False)
    assert len(set(await asyncio.gather(*calls))) == 1
    await heard(rig)
    rig.client.require_room()


@with_engines(2)
async def test_another_model_is_not_used_until_all_have_it(cluster, caplog):
    (old, new), rig = cluster.engines, await cluster.frontend()
    old.start()
    await until(lambda: rig.client.serving_engines)
    new.welcome = replace(WELCOME, model_names=["next"], fingerprint="next")
    new.start()
    await until(lambda: "Engine 1 is not used" in caplog.text)
    assert {await served_by(rig, cluster.engines, str(number)) for number in range(6)} == {old}
    old.kill()
    await until(lambda: not rig.client.serving_engines)
    old.welcome = new.welcome
    old.start()
    await until(lambda: rig.client.serving_engines == 2)
    assert await names(rig) == ["next"]


@with_engines(2)
async def test_a_name_stands_for_its_addresses_as_they_change(cluster):
    port, hosts, (first, second) = free_port(), [], cluster.engines
    first.endpoint, second.endpoint = (Endpoint(f"tcp://127.0.0.{number}:{port}") for number in (1, 2))

    def getaddrinfo(host, *_, **__):
        if host != "engines" or not hosts:
            raise socket.gaierror
        return [(0, 0, 0, "", (each, 0)) for each in (*hosts, "::1")]

    cluster.patch.setattr(discovery.socket, "getaddrinfo", getaddrinfo)
    cluster.start()
    rig = await cluster.frontend([Endpoint(f"tcp://engines:{port}")], serving=0)
    hosts[:] = ["127.0.0.1"]
    await until(lambda: rig.client.serving_engines)
    wanted, first.is_held = await complete(rig), True
    call, _ = await begun(rig, cluster.engines)
    first.kill()
    hosts.clear()
    await until(lambda: not rig.client._fleet._links)
    hosts[:] = ["127.0.0.2"]
    assert await call == wanted and len(rig.client._fleet.replicas) == 1

    second.is_held = True
    call, _ = await begun(rig, cluster.engines)
    first.is_held, hosts[:] = first.start(), ["127.0.0.1"]
    await until(lambda: rig.client.serving_engines == 2)
    assert {await served_by(rig, cluster.engines, str(number)) for number in range(6)} == {first}
    second.is_held = False
    assert await call == wanted and len(second.submitted) == 2


@with_engines(3)
async def test_metrics_are_one_valid_page_with_each_engine_once(cluster):
    engines = first, second, third = cluster.engines
    first.name, second.name, third.name = 'a "b"', "twin", "twin"
    cluster.start()
    detour = Endpoint(first.endpoint.address.replace("/engine.sock", "/./engine.sock"))
    lone, rig = (
        await cluster.frontend([first.endpoint], serving=1),
        await cluster.frontend([*(e.endpoint for e in engines), detour]),
    )
    await until(lambda: len(first._submits) == 3)
    await complete(lone, SYSTEM)
    assert await lone.client.metrics() == first.page() and not first.submitted[0].marks

    async def scrape():
        families = text_string_to_metric_families((await rig.call("/metrics"))[1])
        return [
            [(each.labels.pop("engine"), each.labels, each.value) for each in family.samples] for family in families
        ]

    taken, up = await scrape()
    assert taken[0] == ('a "b"', {"model": "a {b}"}, 1)
    assert sorted(up) == sorted((name, {}, 1) for name in ('a "b"', f"twin-{second.life}", f"twin-{third.life}"))
    cluster.patch.setattr(records, "STRAGGLER_SECONDS", 0.1)
    third.is_mute = True
    labels = {name for name, *_ in (await scrape())[1]}
    assert labels and labels <= {'a "b"', f"twin-{second.life}"}


@with_engines(3)
async def test_adapters_reach_every_replica_and_come_back(cluster):
    engines = first, second, late = cluster.engines
    first.start(), second.start()
    one, two = await cluster.frontend(), await cluster.frontend()
    assert [await load(one, name, f"/{name}") for name in "ab"] == [None, None]
    assert (await two.client.administer(messages.UnloadAdapter("lora", "a"))).fault is None
    assert list(first.adapters) == list(second.adapters) == ["b"]
    wanted = await complete(two, model="b")
    assert wanted != await complete(two)
    late.start()
    await until(lambda: list(late.adapters) == ["b"])

    hold(engines)
    call, _ = await begun(one, engines, model="b")
    for engine in engines:
        engine.kill()
    await until(lambda: not one.client.serving_engines)
    first.is_busy = True
    first.start()
    await until(lambda: one.client.serving_engines)
    first.kill()  # Before it has adopted anything.
    await until(lambda: not one.client.serving_engines)
    first.is_busy = False
    hold(cluster.start(), False)
    assert await call == wanted
    await until(lambda: all(list(engine.adapters) == ["b"] for engine in engines))


@with_engines(2)
async def test_a_replica_that_cannot_load_an_adapter_is_named_and_gets_none_of_its_requests(cluster):
    engines, rig = cluster.start(), await cluster.frontend()
    able, unable = engines
    await load(rig, "a", "/old")
    unable.unreadable.add("/new")
    assert await load(rig, "a", "/new") == "the change was made, but not on every replica: engine 1: no such folder"
    assert {await served_by(rig, engines, str(number), model="a") for number in range(8)} == {able}
    assert len(unable.changes) == 2

    able.is_held = True
    call, _ = await begun(rig, engines, model="a")
    able.stop()
    assert await call == (400, "the adapter was unloaded or replaced, and no engine has it any more")
    assert await names(rig) == ["m"]
    unable.unreadable.clear()
    unable.lose_workers(), unable.regain_workers()
    await until(lambda: "a" in rig.client._offer.catalog.adapters)
    assert (await rig.call("/v1/models/a"))[1]["root"] == "/new"


@with_engines(2)
async def test_the_model_is_switched_on_every_replica(cluster):
    engines, rig = cluster.start(), await cluster.frontend()
    await load(rig, "a", "/a")
    hold(engines)
    call, _ = await begun(rig, engines)
    assert not (await rig.client.administer(messages.UnloadModel())).fault
    assert (await call, await names(rig)) == ((503, "the model was unloaded"), [])
    engines[0].unreadable.add("m")
    done = await rig.client.administer(messages.LoadModel(ModelConfig(model="m"), EngineConfig(), ParallelConfig()))
    assert (done.fault, await names(rig), engines[1].adapters) == ("engine 0: no such model", ["m"], {})


@with_engines(2)
async def test_kobolds_notes_and_choice_follow_a_request_to_a_replica_that_joins(cluster):
    (first, late), key, setting = cluster.engines, {"genkey": "KCPP1"}, "/api/v1/config/soft_prompt"
    first.start()
    one, two = await cluster.frontend(), await cluster.frontend()
    await load(one, "soft", "/soft", "soft prompt")
    await one.call(setting, {"value": "soft"}, "PUT")
    call = asyncio.create_task(one.call("/api/v1/generate", {"prompt": "Hi", "max_length": 30000} | key))
    while not (text := (await two.call("/api/extra/generate/check", key))[1]["results"][0]["text"]):
        await asyncio.sleep(0.01)
    late.is_held = True
    late.start()
    await until(lambda: one.client.serving_engines == two.client.serving_engines == 2)
    assert (await two.call(setting))[1] == {"value": "soft"}
    first.kill()
    await until(lambda: late.running and two.client.serving_engines == 1)
    assert (await two.call("/api/extra/generate/check", key))[1]["results"][0]["text"].startswith(text)
    assert (await two.call(setting))[1] == {"value": "soft"}
    await two.call("/api/extra/abort", key)
    assert (await call)[1]["results"][0]["text"].startswith(text)
    await until(lambda: not late.running)


@with_engines(2)
async def test_a_stored_response_names_its_engine_and_goes_with_it(cluster):
    engines, one, two = cluster.start(), await cluster.frontend(), await cluster.frontend()

    async def respond(rig, **fields):
        return (await rig.call("/v1/responses", {"input": "Hi", "max_output_tokens": 16} | fields))[1]

    first = await respond(one)
    (keeper,) = [engine for engine in engines if first["id"].startswith(f"resp_{engine.life}")]
    assert await two.call(f"/v1/responses/{first['id']}") == (200, first)
    assert (await respond(two, input=[{"id": first["output"][0]["id"]}]))["status"] == "incomplete"
    keeper.status = messages.Status(draining=True)
    await heard(two)
    second = await respond(two, previous_response_id=first["id"])
    assert keeper.life not in second["id"]
    keeper.kill(), keeper.start()
    await until(lambda: keeper.life in [each.life for each in one.client._fleet.connected])
    assert (await one.call(f"/v1/responses/{first['id']}"))[0] == 404
    third = await respond(one, previous_response_id=second["id"])
    assert third["usage"]["input_tokens"] > second["usage"]["input_tokens"] > first["usage"]["input_tokens"]

    hold(engines)
    call = asyncio.create_task(respond(one))
    await until(lambda: any(engine.running for engine in engines))
    for engine in engines:
        engine.kill()
    hold(cluster.start(), False)
    path = f"/v1/responses/{(await call)['id']}"
    await until(lambda: {each.life for each in two.client._fleet.connected} == {each.life for each in engines})
    assert [(await two.call(path, method=method))[0] for method in ("GET", "DELETE", "GET")] == [200, 200, 404]


@with_engines(2)
async def test_a_silent_replica_holds_up_no_change_of_adapters_and_denies_no_response(cluster):
    engines, rig = cluster.start(), await cluster.frontend()
    stored = (await rig.call("/v1/responses", {"input": "Hi", "max_output_tokens": 16}))[1]["id"]
    (keeper,) = [engine for engine in engines if engine.life in stored]
    keeper.is_mute = True
    await until(lambda: rig.client.serving_engines == 1)
    assert await load(rig, "a", "/a") is None
    assert (await rig.call(f"/v1/responses/{stored}", method="DELETE"))[0] == 503
    keeper.is_mute = False
    await until(lambda: list(keeper.adapters) == ["a"] and rig.client.serving_engines == 2)
    assert [(await rig.call(f"/v1/responses/{stored}", method=method))[0] for method in ("DELETE", "GET")] == [200, 404]


@with_engines(2)
async def test_limits_follow_a_rolling_update(cluster):
    engines, rig = cluster.start(takes_adapters=False, max_logprobs=5, longest_span=512), await cluster.frontend()
    seen = []
    for engine in engines:
        engine.stop()
        await until(lambda: rig.client.serving_engines == 1)
        engine.welcome = replace(engine.welcome, takes_adapters=True, max_logprobs=20, longest_span=256)
        engine.start()
        await until(lambda: rig.client.serving_engines == 2)
        catalog = rig.client.require_catalog()
        seen.append((catalog.takes_adapters, catalog.base.max_logprobs, catalog.base.longest_span))
    assert seen == [(True, 5, 256), (True, 20, 256)]
