"""Processes that hang, requests that kill them, and crashes that never end."""

import time

import openai
import pytest

from tests.chaos.load import Load
from tests.support.faults import poison
from tests.support.server import ENDLESS, Server, assert_nothing_is_left, eventually, fault, is_alive

pytestmark = pytest.mark.cluster

POISON = 319  # No text is spelt with it.


@pytest.mark.parametrize("victim", ["worker", "core"])
def test_a_request_that_keeps_killing_is_failed_alone(model, expected, victim):
    deadly = {"prompt": [5, POISON, 6]}
    with Server("run", *model, **poison(victim, POISON)) as server, Load(server, expected) as load:
        load.go_on_a_while()
        status, _, reply = server.send("/v1/completions", deadly, seconds=240)
        assert (status, reply["error"]["code"]) == (400, "request_crashed_engine")
        eventually(lambda: server.send("/health")[0] == 200, 120)
        load.go_on_a_while()
        workers = server.running("cypris_workers")
        assert server.send("/v1/completions", deadly)[0] == 400
        assert server.running("cypris_workers") == workers


@pytest.mark.parametrize("module", ["cypris_workers", "cypris_engine"])
def test_a_hang_turns_readiness_red_and_recovery_follows(model, expected, module):
    with Server("run", *model, "--rank-timeout", 5) as server:
        with Load(server, expected) as load:
            hung_at, (hung,) = load.go_on_a_while(), server.running(module)
            hung.suspend()
            eventually(lambda: server.send("/health")[0] == server.send("/health/ready")[0] == 503, 60)
            assert server.send("/health/live")[0] == 200
            red_at = time.monotonic()
            eventually(lambda: not is_alive(hung) and server.send("/health")[0] == 200, 120)
            load.go_on_a_while()
        assert load.spanning(hung_at, red_at) >= 3


def test_a_crash_loop_fails_what_is_open_and_exits_with_the_cause(model, tmp_path):
    broken = tmp_path / "broken"
    with Server("run", *model, "--max-restarts", 2, **fault(0, "run", "crash"), FAULT_AFTER=str(broken)) as server:
        stream, tree = server.complete("Hi", stream=True, **ENDLESS), server.tree()
        next(stream)
        broken.touch()
        with pytest.raises(openai.APIError, match="SIGSEGV"):
            list(stream)
        assert_nothing_is_left(server, tree)
        assert server.process.wait() == 1
