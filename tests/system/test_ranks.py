"""Several ranks on one machine: whichever of them fails or stalls is named, and nothing is left behind."""

import re
import time

import openai
import pytest

from tests.support.server import ENDLESS, Server, Service, assert_nothing_is_left, eventually, fault, listening_hosts

TIMEOUT = 3
IMPATIENT = ("--rank-timeout", TIMEOUT, "--max-restarts", 0)
STOPPED = "its process is stopped"
slow = pytest.mark.slow


def assert_ends_with(service, tree, cause):
    service.wait_for(f"ERROR +engine +{cause}")
    assert_nothing_is_left(service, tree)
    assert service.process.wait() == 1
    assert len(re.findall("ERROR +engine", service.log)) == 1
    assert not re.search("Connection (reset|closed)", service.log)


@pytest.mark.slow
def test_slow_loading_and_idleness_are_no_stalls_but_a_frozen_rank_is(tiny):
    slow_rank = fault(1, "load_runner", "toil") | {"TOIL_SECONDS": str(TIMEOUT + 2)}
    with Server("run", tiny, "-tp", 2, *IMPATIENT, **slow_rank) as server:
        tree, workers = server.tree(), sorted(server.running("cypris_workers"), key=lambda worker: worker.create_time())
        assert listening_hosts(tree) == {"127.0.0.1"}
        assert {"rank 0", "rank 1"} == set(re.findall(r"INFO +(rank \d) +Loading weights", server.log))

        time.sleep(0.2)
        (engine,) = server.running("cypris_engine")
        wakings, seconds = engine.num_ctx_switches().voluntary, sum(workers[0].cpu_times()[:2])
        time.sleep(TIMEOUT + 1)
        assert engine.num_ctx_switches().voluntary - wakings <= 4 * (TIMEOUT + 1)  # A few for each heartbeat.
        assert sum(workers[0].cpu_times()[:2]) - seconds < 0.2

        stream = server.complete("Hi", stream=True, **ENDLESS)
        next(stream)
        workers[1].suspend()
        assert server.metric("num_requests_running") == 1  # The core still answers.
        with pytest.raises(openai.APIError, match=f"rank 1 stalled in a step: {STOPPED}"):
            list(stream)
        assert_ends_with(server, tree, "rank 1 stalled")


@pytest.mark.parametrize(
    ("function", "action", "cause"),
    [
        ("load_runner", "fail", "rank 1: the worker failed: OSError: the disk is on fire"),
        pytest.param("load_runner", "spin", r"rank 1 stalled while loading: it is stuck in spin \(site", marks=slow),
        pytest.param("open_rank", "freeze", f"rank 1 stalled while opening the model: {STOPPED}", marks=slow),
        pytest.param("connect", "sleep", "rank 1 stalled while connecting to the others: it is stuck in", marks=slow),
        pytest.param("connect", "crash", "rank 1: the worker was killed by SIGSEGV", marks=slow),
        pytest.param("warm_up", "hold_the_gil", "rank 1 stalled while warming up: its process does not", marks=slow),
    ],
)
def test_a_start_ends_with_the_faulty_ranks_own_error(tiny, function, action, cause):
    with Service("run", tiny, "-tp", 2, *IMPATIENT, **fault(1, function, action)) as service:
        eventually(lambda: len(service.running("cypris_workers")) == 2)
        assert_ends_with(service, service.tree(), cause)
        assert "rank 0 stalled" not in service.log


@pytest.mark.parametrize(
    ("width", "rank", "action", "cause"),
    [
        (1, 0, "fail", "rank 0: the worker failed: OSError: the disk is on fire"),
        pytest.param(1, 1, "crash", "rank 1: the worker was killed by SIGSEGV", marks=slow),
        pytest.param(2, 3, "sleep", "rank 3 stalled in a step: it is stuck in sleep", marks=slow),
    ],
)
def test_a_pipelines_open_requests_get_the_faulty_ranks_own_error(tiny, tmp_path, width, rank, action, cause):
    variables = fault(rank, "run", action) | {"FAULT_AFTER": str(trigger := tmp_path / "now")}
    with Server("run", tiny, "-tp", width, "-pp", 2, *IMPATIENT, **variables) as server:
        tree, streams = server.tree(), [server.complete("Hi", stream=True, **ENDLESS) for _ in range(3)]
        trigger.touch()
        for stream in streams:
            with pytest.raises(openai.APIError, match=cause) as raised:
                list(stream)
            assert len(re.findall(r"rank \d", str(raised.value))) == 1
        assert_ends_with(server, tree, cause)


@pytest.mark.parametrize("killed", ["cypris_engine", pytest.param("cypris", marks=slow)])
def test_stopped_processes_do_not_outlive_a_killed_parent(tiny, killed):
    with Service("run", tiny, "-tp", 2, "--max-restarts", 0) as service:
        service.wait_for("The context is")
        tree, parent = service.tree(), service.process if killed == "cypris" else service.running(killed)[0]
        for child in parent.children():
            child.suspend()
        parent.kill()
        assert_nothing_is_left(service, tree)
