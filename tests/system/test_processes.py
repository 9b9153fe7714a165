"""Starting, stopping and dying."""

import os
import re
import shlex
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.server import CYPRIS, ENDLESS, Server, Service, assert_nothing_is_left, eventually

KEY = "a secret of some length"


def test_control_c_ends_open_requests_and_leaves_nothing(tiny):
    shared_memory = set(os.listdir("/dev/shm"))
    with Server("run", tiny, "--frontends", 2) as server:
        curl = shlex.split(re.search(r"curl .*", server.log)[0])
        assert server.send(curl[1].removeprefix(server.url), curl[-1].encode())[2]["choices"]
        tree, stream = server.tree(), server.complete("Hi", stream=True, **ENDLESS)
        assert len(tree) == 7  # Each frontend has a process for the chat template.
        server.press_control_c()
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert_nothing_is_left(server, tree)
        assert (server.process.wait(), "Traceback" in server.log) == (0, False)
    assert set(os.listdir("/dev/shm")) <= shared_memory


@pytest.mark.parametrize("module", ["cypris_workers", "cypris_engine", "supervisor"])
def test_without_restarts_a_death_fails_open_requests_and_ends_all_processes(tiny, module):
    with Server("run", tiny, "--max-restarts", 0) as server, ThreadPoolExecutor() as pool:
        tree, stream = server.tree(), server.complete("Hi", stream=True, **ENDLESS)
        unstreamed = pool.submit(server.complete, "Hi", **ENDLESS)
        eventually(lambda: server.metric("num_requests_running") == 2)
        (server.process if module == "supervisor" else server.running(module)[0]).kill()
        with pytest.raises(openai.APIError, match=r"SIGKILL|engine has stopped|shutting down"):
            list(stream)
        assert unstreamed.exception(10).status_code == 503
        assert_nothing_is_left(server, tree)
        assert server.process.wait() != 0


@pytest.mark.parametrize("module", ["cypris_workers", "cypris_engine", "cypris.http"])
def test_a_death_during_start_up_is_named(tiny, module):
    with Service("run", tiny) as service:
        eventually(lambda: service.running("cypris_workers"))
        tree = service.tree()
        service.running(module)[0].kill()
        assert_nothing_is_left(service, tree)
        assert (service.process.wait(), "killed by SIGKILL" in service.log) == (1, True)


@pytest.mark.slow
def test_frontends_share_the_port_and_one_set_of_metrics_and_all_rest_when_idle(tiny):
    with Server("run", tiny, "--frontends", 2) as server:
        for paused in server.running("cypris.http"):
            paused.suspend()
            eventually(lambda paused=paused: paused.status() == "stopped")
            assert server.send("/v1/completions", {"prompt": "Hello"})[0] == 200
            paused.resume()
        assert server.metric("prompt_tokens_total") == 10

        def seconds_used():
            return sum(sum(process.cpu_times()[:2]) for process in server.tree())

        time.sleep(1)
        before = seconds_used()
        time.sleep(10)
        assert seconds_used() - before < 0.1


def test_a_frontend_apart_waits_for_its_engine_and_outlives_it(tiny, tmp_path):
    link = ("--engine", f"ipc://{tmp_path}/engine.sock")
    frontend = Server("frontend", *link)
    frontend.wait_for("Waiting for the engine")
    with Service("engine", tiny, *link) as engine, frontend:
        text = frontend.complete("Hi", seed=1).choices[0].text
        assert len(frontend.running("cypris.text.template_process")) == 1
        with Service("engine", tiny, *link) as rival:
            rival.wait_for("another engine is listening")
        stream = frontend.complete("Hi", stream=True, **ENDLESS)
        engine.press_control_c()
        with pytest.raises(openai.APIError, match="engine has stopped"):
            list(stream)
        assert frontend.send("/health")[0] == frontend.send("/v1/completions", {"prompt": "Hi"})[0] == 503
        assert (engine.process.wait(15), list(tmp_path.iterdir())) == (0, [])
        assert not frontend.running("cypris.text.template_process")
        with Service("engine", tiny, *link):
            frontend.wait_for("The engine is back")
            eventually(lambda: len(frontend.running("cypris.text.template_process")) == 1)
            assert frontend.complete("Hi", seed=1).choices[0].text == text


@pytest.mark.slow
def test_over_tcp_only_frontends_with_the_key_are_served_and_a_dead_ones_requests_are_dropped(tiny):
    with Service("engine", tiny, "--engine", "tcp://127.0.0.1:*", CYPRIS_ENGINE_KEY=KEY) as engine:
        link = ("--engine", engine.wait_for(r"--engine (\S+)\n")[1])
        with Service("frontend", *link, CYPRIS_ENGINE_KEY=KEY + "!") as stranger:
            stranger.wait_for("refused the connection; check --engine-key")
        with (
            Server("frontend", *link, "--engine-key", KEY) as one,
            Server("frontend", *link, "--engine-key", KEY) as two,
        ):
            with one.complete("Hi", stream=True, **ENDLESS):
                eventually(lambda: two.metric("num_requests_running") == 1)
                one.running("cypris.http")[0].kill()
            eventually(lambda: two.metric("kv_cache_usage_perc") == 0, 5)
            assert two.complete("Hi", ignore_eos=True).usage.completion_tokens == 16


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["./no-such-folder"], "no-such-folder does not exist"),
        (["TINY", "--max-model-len", "32000", "--cpu-kvcache-space", "0.001"], r"fits:\n +--max-model-len 2096\n"),
        (["TINY", "--ssl-certfile", "/no/such.pem"], "cannot load --ssl-certfile"),
        (["TINY", "--port", "BUSY"], "cannot listen on 127.0.0.1"),
    ],
)
def test_a_start_that_cannot_work_says_why(tiny, words, cause):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        names = {"TINY": tiny, "BUSY": busy.getsockname()[1]}
        with Service("run", *(names.get(word, word) for word in words)) as service:
            service.wait_for(cause)
            assert (service.process.wait(15), "Traceback" in service.log) == (1, False)


@pytest.mark.parametrize("words", [[], ["run"], ["frontend"], ["probe"], ["bench"]])
def test_help_imports_nothing_slow(words):
    result = subprocess.run(
        [CYPRIS[0], "-X", "importtime", *CYPRIS[1:], *words, "--help"], capture_output=True, text=True
    )
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert (result.returncode, "usage: cypris" in result.stdout) == (0, True)
    assert not imported & {"torch", "transformers", "numpy", "fastapi", "aiohttp", "zmq", "tokenizers"}
