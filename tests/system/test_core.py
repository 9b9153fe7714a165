"""The engine's side of recovery, as its supervisor and its frontends see it."""

import shutil
import signal

import pytest
from msgspec.structs import replace

from cypris.grammar.constraint import lark
from cypris_proto import engine_messages as messages
from cypris_proto.adapters import AdapterSource
from cypris_proto.config import AdapterConfig, EngineConfig
from cypris_proto.engine_messages import Goodbye, Identity, OnTrial, Outputs, Restarting, Status, Welcome
from cypris_proto.process import DRAIN_SIGNAL
from cypris_proto.sampling import Ban, Dry, Mirostat, Sampling
from tests.support.adapters import write_lora
from tests.support.bare_engine import BareEngine, launch_of
from tests.support.faults import poison
from tests.support.grammars import as_grammar
from tests.support.server import fault

pytestmark = pytest.mark.cluster

ENDLESS = 30000
LETTERS = as_grammar(lark("start: /[a-z]{9}-[0-9]{9,}/", "grammar"))
STATEFUL = [
    Sampling(seed=1, repetition_penalty=1.5, frequency_penalty=2, presence_penalty=1, prompt_logprobs=0),
    Sampling(seed=2, mirostat=Mirostat(3, 0.5, 6)),
    Sampling(temperature=0, logit_bias={9: 50, 10: 40}, bans=[Ban([9], end=7), Ban([10], after=[10, 10])]),
    Sampling(temperature=0, dry=Dry(2, 2, 1, 0, []), no_repeat_ngram_size=2),
    Sampling(seed=3, grammar=LETTERS),
]


@pytest.fixture
def set_variables(monkeypatch):
    def set_all(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    return set_all


def test_killed_workers_come_back_with_their_adapters_and_requests_go_on(tiny, tmp_path):
    for name in ("named", "kept", "lost"):
        write_lora(tmp_path / name, tiny)
    options = EngineConfig(cpu_kvcache_space=0.25, adapters=AdapterConfig(lora_modules=(f"named={tmp_path}/named",)))
    with BareEngine(launch_of(tiny, tmp_path, engine=options)) as engine:
        link = engine.link()
        first = link.hear(Welcome)
        assert [type(message) for message in link.heard[:2]] == [Identity, Status]
        for name in ("kept", "lost"):
            assert not link.change(messages.LoadAdapter(AdapterSource("lora", name, f"{tmp_path}/{name}"))).fault
        assert not link.change(messages.Adopt(messages.Decree(1, "lora", "named", None))).fault
        shutil.rmtree(tmp_path / "named")
        shutil.rmtree(tmp_path / "lost")
        whole = [link.submit(max_tokens=12, sampling=sampling, stop_tokens=[1]) for sampling in STATEFUL]
        expected, dropped = list(map(link.tokens, whole)), link.submit(max_tokens=ENDLESS)
        link.hear(Outputs)

        engine.workers()[0].kill()
        assert "killed by SIGKILL" in link.hear(Restarting).reason
        fence = link.hear(messages.Echo)
        assert engine.link().hear(Restarting)
        assert (link.change(messages.UnloadModel()).cause, link.metric("engine_ready")) == ("busy", 0)
        second = link.hear(Welcome)
        stale = link.submit()
        link.send(fence)

        assert (second.fingerprint, second.max_model_len) == (first.fingerprint, first.max_model_len)
        assert [adapter.source.name for adapter in second.adapters] == ["kept"]
        assert {each.name: bool(each.path) for each in second.decrees} == {"kept": True, "named": False}
        for sampling, request, tokens in zip(STATEFUL, whole, expected, strict=True):
            if sampling.mirostat:
                mu = link.outputs(request)[4].mirostat_mus[0]
                sampling = replace(sampling, mirostat=replace(sampling.mirostat, mu=mu))
            again = link.submit(max_tokens=12, sampling=sampling, stop_tokens=[1], output=tokens[:5])
            assert link.tokens(again) == tokens[5:] != []
            assert len(link.outputs(again)[0].prompt_scores or []) == (0 if sampling.prompt_logprobs is None else 2)
        assert link.tokens(link.submit(adapter=second.adapters[0].id)) != link.tokens(link.submit())
        assert not link.outputs(stale) and not link.outputs(dropped)[-1].finish
        assert (link.metric("worker_restarts_total"), link.metric("engine_ready")) == (1, 1)
        link.hear(Status, lambda status: status == Status(submits=14))


def test_a_hang_shows_as_a_stall_a_suspect_is_named_and_a_crash_loop_ends(tiny, tmp_path, set_variables):
    set_variables(**poison("worker", 77, "sleep"))
    with BareEngine(launch_of(tiny, tmp_path, most_restarts=1, rank_timeout=3)) as engine:
        link = engine.link()
        link.hear(Welcome)
        innocent, guilty = link.submit(trial=2, max_tokens=ENDLESS), link.submit([5, 77], trial=2)
        link.hear(Status, lambda status: status.stalled)
        assert (link.metric("engine_stalled"), link.metric("engine_ready")) == (1, 0)
        assert "rank 0 stalled in a step: it is stuck in sleep" in link.hear(Restarting).reason
        assert [each.id for each in link.heard if isinstance(each, OnTrial)] == [innocent, guilty]

        link.hear(Welcome)
        engine.workers()[0].kill()
        link.hear(Restarting)
        while not engine.workers():
            link.hear(Status)
        engine.workers()[0].kill()
        assert "Giving up after 1 restart(s) in a row" in link.hear(Goodbye).reason
        assert (engine.end(), engine.child.gave_up) == (1, True)


def test_a_restart_that_fails_is_tried_again_with_all_ranks(tiny, tmp_path, set_variables):
    (once := tmp_path / "once").touch()
    set_variables(**fault(1, "load_runner", "fail"), FAULT_ONCE=once)
    with BareEngine(launch_of(tiny, tmp_path, tensor_parallel_size=2)) as engine:
        link = engine.link()
        link.hear(Welcome)
        tokens, workers = link.tokens(link.submit()), engine.workers()
        once.unlink()
        workers[0].kill()
        link.hear(Restarting, lambda news: "the disk is on fire" in news.reason)
        link.hear(Welcome)
        assert link.tokens(link.submit()) == tokens
        assert len(engine.workers()) == 2 and not set(workers) & set(engine.workers())


def test_a_switch_outlasts_the_core_and_a_drain_finishes_what_is_open(tiny, tmp_path):
    launch = replace(launch_of(tmp_path / "nothing", tmp_path), switch=messages.UnloadModel())
    with BareEngine(launch) as engine:
        link = engine.link()
        link.hear(messages.NoModel)
        switch = messages.LoadModel(launch_of(tiny, tmp_path).model, launch.engine, launch.parallel)
        link.send(messages.Admin(0, switch))
        fingerprint = link.hear(Welcome).fingerprint
        link.hear(messages.AdminDone)
        engine.child.send_signal(signal.SIGTERM)
        assert link.hear(Goodbye).reason == "the engine has stopped"
        assert engine.end() == 0 and engine.child.beats and engine.child.launch.switch == switch

    copy = replace(switch.model, model=str(shutil.copytree(tiny, tmp_path / "copy")), dtype="bfloat16")
    with BareEngine(replace(launch, switch=replace(switch, model=copy))) as engine:
        link, leaving = engine.link(), engine.link()
        for each in (link, leaving):
            assert each.hear(Welcome).fingerprint == fingerprint
        leaving.submit(max_tokens=ENDLESS)
        link.hear(Status, lambda status: status.running == 1)
        leaving.dealer.close()
        link.hear(Status, lambda status: not status.running)

        request = link.submit(max_tokens=ENDLESS)
        engine.child.send_signal(DRAIN_SIGNAL)
        link.hear(Status, lambda status: status.draining and status.running)
        last = link.submit(max_tokens=200)
        link.send(messages.Abort([request], "stop"))
        link.hear(Goodbye)
        assert (len(link.tokens(last)), engine.end(), engine.child.has_served) == (200, 0, True)


def test_a_core_names_the_suspect_that_then_kills_it(tiny, tmp_path, set_variables):
    set_variables(**poison("core", 77))
    with BareEngine(launch_of(tiny, tmp_path)) as engine:
        link = engine.link()
        link.hear(Welcome)
        guilty = link.submit([5, 77], trial=2)
        assert link.hear(OnTrial).id == guilty
        assert (engine.end(), engine.child.gave_up) == (-signal.SIGSEGV, False)
