"""The registry of adapters and their requests, against ranks that check every slot and page that a step uses."""

import random
import time
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from cypris_engine.adapters import registry as adapters_module
from cypris_engine.adapters.registry import MOST_READS
from cypris_engine.frontends import connections as frontends_module
from cypris_engine.scheduling.grammars import SPARE_TEXTS
from cypris_proto.engine_messages import AdapterAdded, AdapterRemoved, AdminDone, Decreed, Echo, UnloadAdapter
from cypris_proto.sampling import Grammar
from cypris_proto.worker_messages import DropAdapter, Prepare, ReadAdapter
from tests.support.fake_worker import VOCAB, next_token, salt_of
from tests.support.serving_rig import ROOMY, THEM, US, ServingRig

GRAMMAR = Grammar("name", "", [1])


@pytest.fixture
def no_grace(monkeypatch):
    monkeypatch.setattr(adapters_module, "GRACE_SECONDS", 0)


def alone(adapter, prompt, count):
    tokens = [0] * (adapter.description.virtual_tokens if adapter else 0) + list(prompt)
    for _ in range(count):
        tokens.append(next_token(tokens, salt_of(adapter)))
    return tokens[-count:]


@pytest.mark.parametrize("seed", range(12))
def test_whatever_is_loaded_and_unloaded_meanwhile_a_request_gets_its_own_adapters_tokens(seed, no_grace):
    rng = random.Random(seed)
    sizes = replace(ROOMY, rows=rng.choice([2, 8]), pages=rng.choice([17, 200]), step_tokens=rng.choice([5, 32]))
    rig = ServingRig(sizes, seed, max_loras=rng.choice([1, 2, 4]), max_prompt_adapters=1, max_cpu_loras=5)
    stem, asked, expected = rng.choices(range(VOCAB), k=20), [], {}
    for _ in range(500):
        name, kind = rng.choice("abcdefg"), rng.choice(["lora", "lora", "soft prompt"])
        if rng.random() < 0.15:
            path = rng.choice(["broken", "own 1", *(f"{kind} {index}" for index in range(9))])
            asked.append(rig.ask_to_load(name, path if kind == "lora" else f"soft {path}", kind, rng.random() < 0.7))
        if rng.random() < 0.05:
            asked.append(rig.ask(UnloadAdapter(kind, name)))
        if rng.random() < 0.25:
            request = rng.choice([None, *rig.registry.served.values()]), stem[: rng.randint(1, 20)], rng.randint(1, 16)
            expected[rig.submit(*request)] = alone(*request)
        if rng.random() < 0.02 and expected:
            rig.serving.abort(US, expected.popitem()[0], "abort")
        rig.turn(reads=rng.random() < 0.5)
        assert len(rig.registry.served) <= 5 and len(rig.registry.usable) + len(rig.registry.loads) <= 10
    rig.finish()

    assert {request_id: rig.tokens(request_id) for request_id in expected} == expected
    assert all(map(rig.done, asked)) and rig.ranks.sent(DropAdapter)
    known = {}
    for message in (message for frontend, message in rig.frontends.heard if frontend == THEM):
        if isinstance(message, AdapterAdded):
            known[message.adapter.source.name] = message.adapter.id
        elif isinstance(message, AdapterRemoved):
            known = {name: each for name, each in known.items() if each != message.id}
    served = rig.serving.greeter.welcome().adapters
    assert set(known.values()) == set(rig.ranks.worker.adapters) == {each.id for each in served}


def test_all_frontends_know_of_a_change_before_it_is_done():
    rig = ServingRig()
    adapter = rig.load("a")
    rig.done(rig.ask(UnloadAdapter("lora", "a")))
    messages = [message for _, message in rig.frontends.heard]
    kinds = [*[AdapterAdded] * 2, *[Decreed] * 2, AdminDone, *[AdapterRemoved] * 2, *[Decreed] * 2, AdminDone]
    assert list(map(type, messages)) == kinds
    assert messages[::5] + messages[4::5] == [
        AdapterAdded(adapter),
        AdapterRemoved(adapter.id),
        *map(AdminDone, (0, 1)),
    ]


@pytest.mark.parametrize("end", ["echoes", "leaves", "hangs"])
def test_a_change_is_not_done_while_a_frontend_has_yet_to_apply_it(end, monkeypatch):
    rig = ServingRig()
    rig.frontends.hanging.add(THEM)
    asked = rig.ask_to_load("a")
    rig.finish()
    assert not rig.done(asked) and 0 < rig.frontends.report_changes() <= frontends_module.ECHO_SECONDS
    if end == "echoes":
        rig.frontends.take_echo(THEM, Echo(0))
    elif end == "leaves":
        del rig.frontends.greeted[THEM]
    else:
        later = time.monotonic() + frontends_module.ECHO_SECONDS
        monkeypatch.setattr(frontends_module, "time", SimpleNamespace(monotonic=lambda: later))
    assert rig.done(asked) == AdminDone(asked)


def test_only_the_same_weights_find_an_adapters_pages():
    rig, hits = ServingRig(), []
    for path in ("first", "second", "first"):
        request_id = rig.submit(rig.load("a", path, replace=True), range(10))
        rig.finish()
        hits.append(rig.end_of(request_id).cached_tokens)
    assert hits == [0, 0, 8]


def test_a_replaced_adapter_serves_latecomers_for_a_while_and_then_fails_them_alone(monkeypatch):
    rig = ServingRig()
    old, new = rig.load("a", "old"), rig.load("a", "new", replace=True)
    late = rig.submit(old)
    rig.finish()
    assert rig.tokens(late) == alone(old, [1, 2, 3], 4) and not rig.ranks.sent(DropAdapter)
    monkeypatch.setattr(adapters_module, "GRACE_SECONDS", 0)
    rig.finish()
    too_late, other = rig.submit(old), rig.submit(new)
    rig.finish()
    assert "unloaded or replaced" in rig.end_of(too_late).error and rig.end_of(too_late).refused
    assert rig.end_of(other).finish == "length" and rig.ranks.sent(DropAdapter) == [DropAdapter(old.id)]


@pytest.mark.parametrize(
    ("options", "arguments", "words"),
    [
        ({}, [""], "name must have 1 to 256 printable"),
        ({}, ["x" * 257], "name must have"),
        ({}, ["two\nlines"], "name must have"),
        ({}, ["b", "nul\0"], "path must have"),
        ({}, ["base"], "a name of the model itself"),
        ({}, ["a", "weights", "soft prompt"], "a LoRA adapter named 'a' is loaded already"),
        ({}, ["b", "broken"], "cannot load the LoRA adapter 'b': it has no weights"),
        ({}, ["a", "broken", "lora", True], "it has no weights"),
        ({}, ["b", "differs"], "the ranks found different files"),
        ({"max_cpu_loras": 1}, ["b"], "raise --max-cpu-loras"),
        ({"enable_prompt_adapter": False}, ["b", "weights", "soft prompt"], "--enable-prompt-adapter"),
        ({"sizes": replace(ROOMY, max_model_len=5)}, ["b", "weights", "soft prompt"], "fill the context of 5"),
    ],
)
def test_a_load_that_fails_says_why_and_changes_nothing(options, arguments, words):
    rig = ServingRig(**options)
    kept = rig.load("a")
    assert words in rig.load(*arguments).fault
    rig.finish()
    assert rig.serving.greeter.welcome().adapters == [kept] and list(rig.ranks.worker.adapters) == [kept.id]


def test_a_lora_needs_its_flag():
    assert "--enable-lora" in ServingRig(enable_lora=False).load("a").fault


def test_loads_take_turns_beside_the_steps_and_can_be_called_off():
    rig = ServingRig()
    asked, request_id = [rig.ask_to_load(str(index)) for index in range(MOST_READS + 2)], rig.submit(None)
    for _ in range(20):
        rig.turn(reads=False)
    assert rig.end_of(request_id).finish == "length" and len(rig.ranks.sent(ReadAdapter)) == MOST_READS
    assert rig.done(rig.ask_to_load("0", replace=True)).cause == "busy"
    assert rig.done(rig.ask(UnloadAdapter("soft prompt", "0"))).cause == "not found"
    assert not any(rig.done(rig.ask(UnloadAdapter("lora", name))).fault for name in ("0", str(MOST_READS)))
    rig.finish()
    assert [index for index, each in enumerate(asked) if rig.done(each).fault] == [0, MOST_READS]
    assert len(rig.ranks.worker.adapters) == MOST_READS


def test_replaced_adapters_cannot_pile_up_behind_long_requests():
    rig = ServingRig(max_cpu_loras=1)
    for _ in range(5):  # Without requests, they make room at once.
        request_id = rig.submit(rig.load("a", replace=True))
        rig.serving.abort(US, request_id, "abort")
    rig.submit(rig.registry.served["a"], max_tokens=60)
    rig.load("a", replace=True)
    assert rig.load("a", replace=True).cause == "busy"


def test_giving_up_ends_every_request_and_load():
    rig = ServingRig()
    rig.submit(rig.load("a"), max_tokens=60)
    asked = rig.ask_to_load("b")
    rig.turn(reads=False)
    rig.serving.give_up("the model was unloaded")
    assert rig.done(asked).fault == "the model was unloaded" and not rig.serving.gauges.requests


def test_a_request_is_checked_against_its_adapters_vocabulary_and_virtual_tokens():
    rig = ServingRig()
    wide, plain, soft = rig.load("wide", "own 2"), rig.load("plain"), rig.load("soft", "prompt", "soft prompt")
    cases = [(wide, [VOCAB + 1], 1), (soft, [1], 58), (wide, [VOCAB + 2], 1), (plain, [VOCAB], 1), (soft, [1], 59)]
    ids = [rig.submit(*case) for case in cases]
    rig.finish()
    endings = [(rig.end_of(each).error or "")[-12:] for each in ids]
    assert endings == ["", "", "een 0 and 12", "een 0 and 10", "in 59 tokens"]


def test_a_grammar_is_compiled_once_for_each_text_and_a_text_goes_with_its_last_adapter(no_grace):
    rig = ServingRig()
    one, twin, plain = rig.load("one", "own 1"), rig.load("twin", "own 1"), rig.load("plain")
    for adapter in (None, one, twin, plain):
        rig.submit(adapter, grammar=replace(GRAMMAR, text_key="a frontend has no say"))
    rig.finish()
    (order,) = rig.ranks.sent(Prepare)
    assert [each.text_key for each in order.grammars] == ["", one.text_key]
    assert order.adapter_texts == {one.text_key: one.description.text}
    for name, later_orders in (
        ("one", []),
        ("twin", [Prepare([], [order.grammars[1].name], None, {}, [one.text_key])]),
    ):
        rig.ask(UnloadAdapter("lora", name))
        rig.finish()
        assert rig.ranks.sent(Prepare)[1:] == later_orders


def test_the_rank_keeps_few_texts_that_no_request_has_and_is_sent_one_again():
    rig, texts = ServingRig(), set()
    for adapter in [rig.load(str(extra), f"own {extra}") for extra in range(SPARE_TEXTS + 3)] * 2:
        rig.submit(adapter, grammar=GRAMMAR)
        rig.finish()
        order = rig.ranks.sent(Prepare)[-1]
        texts = (texts - set(order.forgotten_texts)) | set(order.adapter_texts)
        assert adapter.text_key in texts and len(texts) <= SPARE_TEXTS + 1
