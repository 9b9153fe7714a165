"""Each kind of process is killed under load, at seeded moments."""

import os
import time

import openai
import pytest

from tests.chaos.load import Load
from tests.support.server import (
    ENDLESS,
    Server,
    Service,
    assert_all_is_freed,
    assert_nothing_is_left,
    eventually,
    is_alive,
)

pytestmark = pytest.mark.cluster

WORKER, CORE, FRONTEND = "cypris_workers", "cypris_engine", "cypris.http"


def is_ready(server):
    return server.send("/health")[0] == 200


def test_streams_carry_on_when_the_worker_or_the_core_is_killed(model, expected):
    outages = []
    with Server("run", *model, "--frontends", 2) as server:
        with Load(server, expected, seed=1) as load:
            for module in load.random.sample([WORKER, CORE] * 2, 4):
                killed_at = load.go_on_a_while()
                server.running(module)[0].kill()
                eventually(lambda: not is_ready(server))
                assert server.send("/health/live")[0] == 200
                outages.append((killed_at, time.monotonic()))
                eventually(lambda: is_ready(server), 120)
            load.go_on_a_while()
        assert all(load.spanning(*outage) >= 3 for outage in outages)
        assert_all_is_freed(server)
        assert (len(server.running(WORKER)), "Traceback" in server.log) == (1, False)


def test_with_a_replica_no_client_is_even_refused(model, expected):
    with Server("run", *model, "--data-parallel-size", 2) as server:
        with Load(server, expected, seed=2) as load:
            for module in (CORE, WORKER):
                load.go_on_a_while()
                before = server.running(WORKER)
                load.random.choice(server.running(module)).kill()
                eventually(lambda before=before: set(server.running(WORKER)) - set(before), 60)
                eventually(lambda: server.send("/metrics")[2].count("cypris:engine_ready{") == 2, 120)
                eventually(lambda: all(server.metric("engine_ready", engine=name) for name in "01"), 120)
            load.go_on_a_while()
        assert load.refusals == 0


def test_a_killed_frontends_requests_are_freed_and_the_others_notice_nothing(model, expected, tmp_path):
    link = ("--engine", f"ipc://{tmp_path}/engine")
    engine = Service("engine", *model, *link, "--max-num-seqs", 24)
    with engine, Server("frontend", *link) as doomed, Server("frontend", *link) as spared:
        with Load(spared, expected, seed=3) as load:
            load.go_on_a_while()
            stream = doomed.complete("Hi", stream=True, n=30, **ENDLESS)  # Some of them wait.
            next(stream)
            doomed.running(FRONTEND)[0].kill()
            with pytest.raises(Exception, match=r"peer closed|reset|Connection"):
                list(stream)
            load.go_on_a_while()
        assert load.refusals == 0
        assert_all_is_freed(spared)
        assert spared.metric("request_success_total", finished_reason="abort") >= 30
        assert doomed.complete("Hi", ignore_eos=True).usage.completion_tokens == 16  # From its successor.


def test_nothing_outlives_a_killed_supervisor(model):
    shared_memory = set(os.listdir("/dev/shm"))
    with Server("run", *model, "--frontends", 2, "--data-parallel-size", 2) as server:
        streams = [server.complete(f"Hi {number}", stream=True, **ENDLESS) for number in range(4)]
        workers = server.running(WORKER)
        workers[0].kill()
        eventually(lambda: set(server.running(WORKER)) - set(workers), 60)  # In the midst of a restart.
        tree = server.tree()
        server.process.kill()
        for stream in streams:
            with pytest.raises(openai.APIError, match=r"shutting down|engine has stopped"):
                list(stream)
        assert_nothing_is_left(server, tree)
        assert not any(map(is_alive, workers))
    assert set(os.listdir("/dev/shm")) <= shared_memory
