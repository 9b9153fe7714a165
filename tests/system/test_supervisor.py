"""Restarts, draining, replicas and probes, through the command."""

import contextlib
import http.client
import json
import re
import shutil
import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import openai
import psutil
import pytest

from tests.support.server import CYPRIS, ENDLESS, Server, Service, assert_nothing_is_left, eventually, is_alive

pytestmark = pytest.mark.cluster

KEY = "a secret of some length"


def kill_and_await_successor(service, module):
    (victim,) = service.running(module)
    victim.kill()
    return eventually(lambda: [each for each in service.running(module) if each != victim])[0]


def probe(*words):
    result = subprocess.run([*CYPRIS, "probe", *words, "--engine-key", KEY], capture_output=True, text=True)
    assert (result.stdout.count("\n"), result.stderr) == (1, "")
    return result.returncode, result.stdout


def connect(url):
    (connection := http.client.HTTPConnection(urlsplit(url).netloc, timeout=60)).connect()
    return connection


def status(connection, path, body=None):
    connection.request("POST" if body else "GET", path, body and json.dumps(body))
    with connection.getresponse() as response:
        response.read()
        return response.status


def is_refused(url):
    with socket.socket() as caller:
        return caller.connect_ex(("127.0.0.1", urlsplit(url).port)) != 0


def test_frontends_and_cores_come_back_and_nothing_outlives_a_kill_in_mid_restart(tiny):
    with Server("run", tiny, "--max-restarts", 1) as server:
        text = server.complete("Hi", seed=1).choices[0].text
        for _ in range(2):  # With service between them, they are no loop.
            time.sleep(2)
            kill_and_await_successor(server, "cypris.http")
            assert server.complete("Hi", seed=1).choices[0].text == text  # The connection waits for the successor.
        (worker,) = server.running("cypris_workers")
        kill_and_await_successor(server, "cypris_engine")
        assert not psutil.pid_exists(worker.pid)  # Nor is it a zombie.
        eventually(lambda: server.send("/health")[0] == 503)
        eventually(lambda: server.send("/health")[0] == 200, 120)
        assert server.complete("Hi", seed=1).choices[0].text == text
        time.sleep(2)
        tree = server.tree()
        tree += [kill_and_await_successor(server, module) for module in ("cypris.http", "cypris_engine")]
        server.process.kill()
        assert_nothing_is_left(server, tree)


def test_a_crash_loop_of_cores_stops_all_with_its_cause(tiny, tmp_path):
    with Server("run", model := shutil.copytree(tiny, tmp_path / "model"), "--max-restarts", 1) as server:
        tree, stream = server.tree(), server.complete("Hi", stream=True, **ENDLESS)
        shutil.rmtree(model)
        server.running("cypris_engine")[0].kill()
        with pytest.raises(openai.APIError, match=r"crash loop.*model does not exist"):
            list(stream)
        server.wait_for(r"Stopping, because of a crash loop\. After 1 restart.*model does not exist")
        assert_nothing_is_left(server, tree)
        assert server.process.wait() == 1


def test_a_frontend_apart_hears_that_no_core_is_to_follow(tiny, tmp_path):
    link = ("--engine", f"ipc://{tmp_path}/e")
    with Service("engine", tiny, *link, "--max-restarts", 0) as engine, Server("frontend", *link) as frontend:
        engine.wait_for("The engine is ready")
        stream = frontend.complete("Hi", stream=True, **ENDLESS)
        engine.running("cypris_engine")[0].kill()
        with pytest.raises(openai.APIError, match="has stopped, because the engine was killed by SIGKILL"):
            list(stream)
        assert engine.process.wait(15) == 1 and not list(tmp_path.iterdir())


def test_a_fatal_fault_is_an_error_in_json_logs():
    result = subprocess.run([*CYPRIS, "frontend", "--log-format", "json", "--engine", "bogus"], capture_output=True)
    line = json.loads(result.stderr)
    assert (result.returncode, line["level"]) == (1, "error") and "'bogus' is neither" in line["message"]


def test_a_frontend_is_live_with_no_engine_and_its_crash_loop_stops_it(tmp_path):
    with Service("frontend", "--engine", f"ipc://{tmp_path}/e", "--max-restarts", 2) as frontend:
        with contextlib.closing(connect(frontend.wait_for(r"Listening at (\S+),")[1])) as connection:
            assert [status(connection, f"/health{kind}") for kind in ("/live", "/ready", "")] == [200, 503, 503]
        for _ in range(2):
            kill_and_await_successor(frontend, "cypris.http")
        frontend.running("cypris.http")[0].kill()
        frontend.wait_for(r"crash loop\. After 2 restart.*the frontend was killed by SIGKILL")
        assert (frontend.process.wait(15), "is ready" in frontend.log) == (1, False)


def test_sigterm_lets_open_requests_finish_until_the_deadline(tiny):
    with Server("run", tiny, "--drain-timeout", 8) as server, ThreadPoolExecutor() as pool:
        tree, (engine,) = server.tree(), server.running("cypris_engine")
        health, generation = connect(server.url), connect(server.url)
        assert status(health, "/health") == status(generation, "/health") == 200
        engine.suspend()
        short = server.complete("Hi", stream=True, max_tokens=20, ignore_eos=True)
        endless = pool.submit(list, server.complete("Hi", stream=True, n=4, **ENDLESS))
        server.process.terminate()
        eventually(lambda: is_refused(server.url))
        with contextlib.closing(health), contextlib.closing(generation):
            assert status(health, "/health") == status(generation, "/v1/completions", {"prompt": "Hi"}) == 503
        engine.resume()
        assert list(short)[-1].choices[0].finish_reason == "length"
        with pytest.raises(openai.APIError, match="shutting down"):
            endless.result(60)
        assert_nothing_is_left(server, tree)
        assert (server.process.wait(), "Traceback" in server.log) == (0, False)


def test_sigterm_stops_a_server_that_is_still_starting(tiny):
    with Service("run", tiny, "--drain-timeout", 600) as service:
        eventually(lambda: service.running("cypris_workers"))
        tree = service.tree()
        service.process.terminate()
        assert_nothing_is_left(service, tree)
        assert (service.process.wait(), "Traceback" in service.log) == (0, False)


def test_replicas_have_cores_and_names_of_their_own_and_an_idle_server_stops_promptly(tiny):
    with Server("run", tiny, "-dp", 2, "--drain-timeout", 600, "--log-format", "json") as server:
        assert set(re.findall(r'engine="(\w+)"', server.send("/metrics")[2])) == {"0", "1"}
        one, two = (set(worker.cpu_affinity()) for worker in server.running("cypris_workers"))
        assert one.isdisjoint(two) or psutil.cpu_count(logical=False) == 1 or len(server.process.cpu_affinity()) == 1
        assert server.complete("Hi").choices  # Its connection stays open.
        tree = server.tree()
        server.process.terminate()
        assert_nothing_is_left(server, tree)
        assert server.process.wait() == 0
        assert sum("is ready at" in json.loads(line)["message"] for line in server.log.splitlines()) == 1


def test_an_engine_apart_is_probed_restarted_when_it_hangs_and_drained(tiny):
    flags = ("--engine-key", KEY, "--rank-timeout", 10, "--drain-timeout", 600)
    with Service("engine", "--engine", "tcp://127.0.0.1:*", tiny, *flags) as engine:
        link = engine.wait_for(r"cypris frontend (--engine \S+)\n")[1].split()
        assert probe(*link, "--ready") == (0, f"{link[1]} is ready\n")
        (hung,) = engine.running("cypris_engine")
        hung.suspend()
        assert probe(*link, "--probe-timeout", "0.5")[0] == 1
        engine.wait_for("because the engine hung for 10 s")
        (worker,) = eventually(lambda: not is_alive(hung) and engine.running("cypris_workers"))
        worker.suspend()
        assert probe(*link) == (0, f"{link[1]} is live\n")
        assert probe(*link, "--ready") == (1, f"{link[1]} is not ready: its model is loading\n")
        worker.resume()
        with Server("frontend", *link, "--engine-key", KEY) as frontend:
            engine.wait_for("The engine has started again")
            tree, stream = engine.tree(), frontend.complete("Hi", stream=True, n=4, **ENDLESS)
            eventually(lambda: frontend.metric("num_requests_running") == 4)
            engine.process.terminate()
            eventually(lambda: "it is draining" in probe(*link, "--ready")[1])
            engine.process.send_signal(signal.SIGTERM)
            with pytest.raises(openai.APIError, match="engine has stopped"):
                list(stream)
        assert_nothing_is_left(engine, tree)
        assert engine.process.wait() == 0
