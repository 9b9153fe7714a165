"""Requests that outlive their engines."""

import asyncio
import random
import time

import pytest
from msgspec.structs import replace

from cypris.generation import Generation, link
from cypris.generation.request import GenerationRequest
from cypris.replicas import dispatcher, flight
from cypris.text.prompt import Prompt
from cypris_proto import engine_messages as messages
from cypris_proto.sampling import Sampling
from tests.support.mock_replicas import LETTERS, WELCOME, begun, complete, load, until, with_engines

STORY = "Once upon a time there were two engines, and a frontend that knew both of them."
KINDS = [
    ("/v1/completions", {"prompt": STORY, "seed": 3, "max_tokens": 60} | fields)
    for fields in (
        {},
        {"n": 3, "logprobs": 2},
        {"best_of": 3},
        {"model": "tuned"},
        {"echo": True, "logprobs": 0},
        {"mirostat_mode": 2, "mirostat_tau": 5, "mirostat_eta": 0.1},
        {"banned_strings": ["ab", "cc", "hd"], "mirostat_mode": 2, "mirostat_tau": 5, "mirostat_eta": 0.1},
        {"use_beam_search": True, "n": 2, "temperature": 0, "max_tokens": 20, "model": "tuned"},
        {"prompt": [STORY, "Hi"], "stop": "ggg"},
    )
] + [("/v1/embeddings", {"input": [STORY[:length] for length in range(1, 30)]})]


async def answers(rig):
    """Any that is refused, since no engine serves just then, is asked again."""

    async def answer(path, body):
        while True:
            await until(lambda: rig.client.serving_engines)
            status, reply = await rig.call(path, body)
            if status == 200:
                return reply.get("choices") or reply["data"]
            assert status == 503, reply

    return await asyncio.gather(*(answer(*kind) for kind in KINDS))


async def disturb(engines, rng):
    while True:
        await asyncio.sleep(rng.uniform(0.005, 0.04))
        engine = rng.choice(engines)
        if not engine.is_up:
            engine.start()
        elif engine.is_mute:
            engine.is_mute = False
        elif not engine.has_model:
            engine.regain_workers()
        elif rng.random() < 0.25:
            engine.is_mute = True
        else:
            rng.choice([engine.kill, engine.lose_workers])()


@pytest.mark.parametrize(("seed", "count"), [(0, 1), (1, 2), (2, 3), (3, 3)])
@with_engines(3)
async def test_no_loss_changes_an_answer(cluster, seed, count):
    cluster.patch.setattr(flight, "SUSPECT_STRIKES", 10**6)  # None is to blame here.
    cluster.patch.setattr(dispatcher, "MOST_STRIKES", 10**6)
    del cluster.engines[count:]
    engines, rig = cluster.start(), await cluster.frontend()
    await load(rig, "tuned", "/tuned")
    wanted, moved = await answers(rig), []
    failures, fail = [], link.Link.fail
    cluster.patch.setattr(link.Link, "fail", lambda *given: failures.append(given) or fail(*given))
    chaos = asyncio.create_task(disturb(engines, random.Random(seed)))
    while len(moved) < 20:
        assert await answers(rig) == wanted
        moved = [
            spec for each in engines for spec in each.submitted if len(spec.tokens) > spec.prompt_len and not spec.part
        ]
    assert not (chaos.done() or failures)
    chaos.cancel()


@with_engines(2)
async def test_a_seeded_answer_depends_on_no_other_request_prompt_or_choice(cluster):
    cluster.start()
    rig = await cluster.frontend()
    await load(rig, "tuned", "/tuned")
    alone = [(await rig.call(*kind))[1] for kind in KINDS]
    *_, together = await asyncio.gather(*(complete(rig, STORY, seed=None) for _ in range(4)), answers(rig))
    assert together == [reply.get("choices") or reply["data"] for reply in alone]
    path, body = KINDS[0]
    _, wider = await rig.call(path, body | {"prompt": ["Hi", STORY], "n": 2})
    assert wider["choices"][2]["text"] == alone[0]["choices"][0]["text"] != wider["choices"][3]["text"]


@with_engines(1)
async def test_a_request_goes_on_from_where_it_was_and_new_clients_are_refused_meanwhile(cluster):
    (engine,), rig = cluster.start(), await cluster.frontend()
    body = {"prompt": STORY, "seed": 1, "echo": True, "logprobs": 0, "max_tokens": 5}
    wanted, catalog, engine.is_held = (await rig.call("/v1/completions", body))[1], rig.client.require_catalog(), True
    cluster.patch.setattr(flight, "SUSPECT_STRIKES", 10)
    call = asyncio.create_task(rig.call("/v1/completions", body))
    for steps in (4, 2, 28):  # Within the prompt's scores, before that place, and two tokens into the output.
        await until(lambda: engine.running)
        for _ in range(steps):
            engine.step()
        engine.lose_workers()
        await until(lambda: not rig.client.serving_engines)
        assert await complete(rig) == (503, "the worker was killed")
        engine.regain_workers()
    engine.is_held = False
    reply, last = (await call)[1], engine.submitted[-1]
    assert (reply["choices"], reply["usage"]) == (wanted["choices"], wanted["usage"])
    assert (len(last.tokens) - last.prompt_len, last.sampling.prompt_logprobs) == (2, None)
    assert rig.client.require_catalog() is catalog


@pytest.mark.parametrize("ending", ["goodbye", "unloading", "another model", "timeout", "short context", "shutdown"])
@with_engines(1)
async def test_a_request_that_cannot_go_on_fails_with_the_cause(cluster, ending):
    (engine,), rig = cluster.start(), await cluster.frontend(recovery_seconds=0.1 if ending == "timeout" else 60)
    engine.is_held = True
    call, _ = await begun(rig, [engine], STORY)
    engine.lose_workers()
    match ending:
        case "goodbye":
            cause = engine.stop() or "the engine has stopped"
        case "unloading":
            engine.tell(messages.NoModel(cause := "the model was unloaded"))
        case "another model":
            cause = engine.tell(replace(WELCOME, fingerprint="next")) or "the engine came back with another model"
        case "timeout":
            cause = "the worker was killed, and no engine took over within 0.1 s (--recovery-timeout)"
        case "short context":
            cause = "the engine that took over has a context of only 20 tokens"
            engine.tell(replace(WELCOME, max_model_len=20))
        case _:
            rig.client.drop(cause := "the server is shutting down")
    assert await call == (503, cause)


@with_engines(1)
async def test_a_shorter_context_caps_the_output_and_is_published(cluster):
    (engine,), rig = cluster.start(), await cluster.frontend()
    wanted, engine.is_held = await complete(rig), True
    call, _ = await begun(rig, [engine])
    engine.lose_workers()
    engine.welcome, engine.is_held = replace(WELCOME, max_model_len=9), False
    engine.regain_workers()
    assert (await call, (await rig.call("/v1/models/m"))[1]["max_model_len"]) == (wanted[:7], 9)


@with_engines(1)
async def test_a_false_alarm_costs_nothing_and_a_pause_of_the_frontend_raises_none(cluster):
    (engine,), rig = cluster.start(), await cluster.frontend()
    engine.is_held = True
    call, _ = await begun(rig, [engine])
    engine.is_mute = True
    time.sleep(0.4)
    await asyncio.sleep(0.02)
    assert rig.client.serving_engines == 1
    await until(lambda: not rig.client.serving_engines)
    assert (await rig.call("/health"))[0] == 503
    engine.is_mute = engine.is_held = False
    assert (len(await call), len(engine.submitted), (await rig.call("/health"))[0]) == (12, 1, 200)


@pytest.mark.parametrize("loss", ["silence", "stop", "kill"])
@with_engines(2)
async def test_a_request_moves_to_another_replica(cluster, loss):
    engines, rig = cluster.start(), await cluster.frontend()
    wanted = await complete(rig)
    for each in engines:
        each.is_held = True
    call, engine = await begun(rig, engines)
    engine.step()
    engines[engine is engines[0]].is_held = False
    setattr(engine, "is_mute", True) if loss == "silence" else getattr(engine, loss)()
    assert await call == wanted
    engine.is_mute = False
    await until(lambda: not engine.running)


@pytest.mark.parametrize("count", [1, 3])
@with_engines(3)
async def test_a_request_that_kills_fails_alone_and_is_refused_afterwards(cluster, count):
    del cluster.engines[count:]
    engines, rig = cluster.start(), await cluster.frontend()
    wanted = [await complete(rig, str(number), max_tokens=50) for number in range(6)]
    calls = [complete(rig, prompt, max_tokens=50) for prompt in (*"012345", "Boom!")]
    *texts, (status, message) = await asyncio.gather(*calls)
    assert (texts, status, "crashed the engine" in message) == (wanted, 400, True)
    assert sum(each.crashes for each in engines) == 3 and sum(each.crashes > 0 for each in engines) <= 2
    await until(lambda: rig.client.serving_engines == count)
    assert await complete(rig, "Boom!", max_tokens=50, seed=2, stream=True) == (400, message)
    assert len(await complete(rig, "Boom?", max_tokens=50)) == 50 and sum(each.crashes for each in engines) == 3


@with_engines(1)
async def test_progress_clears_a_request_and_losses_without_any_are_capped(cluster):
    (engine,), rig = cluster.start(), await cluster.frontend()
    engine.is_held = True
    call, _ = await begun(rig, [engine], max_tokens=100)
    for steps in (0, 0, flight.PROGRESS_TOKENS, *[0] * (dispatcher.MOST_STRIKES - 1)):
        await until(lambda: engine.running)
        for _ in range(steps):
            engine.step()
        engine.lose_workers()
        engine.regain_workers()
    assert await call == (503, "the worker was killed, and the request has now lost 10 engines")
    assert [spec.trial for spec in engine.submitted[:5]] == [0, 0, 8, 0, 8]


@with_engines(1)
async def test_a_reader_that_falls_behind_pauses_its_requests(cluster):
    cluster.patch.setattr(link, "MOST_UNREAD", 10)
    (engine,), rig = cluster.start(), await cluster.frontend()
    request, texts = GenerationRequest([Prompt(LETTERS)], "prompt", Sampling(), n=2, seed=1, max_tokens=100), []
    for is_slow in (False, True):
        generation = Generation(rig.client, rig.client.require_model(), request)
        generation.start()
        if is_slow:
            await until(lambda: engine.aborts == ["later"] * 2)
        sizes = [len(batch) async for batch in generation]
        texts.append([choice.tokens for choice in generation.choices])
    assert texts[0] == texts[1] and sizes[0] == 10 + 2 * link.UNREAD_STEPS
    assert engine.tallies == [messages.Asked(1, 2, 2)] * 2
