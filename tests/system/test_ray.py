"""Ranks on real Ray clusters, which keep to this machine's loopback."""

import contextlib
import os
import re
import secrets
import sys

import openai
import pytest

from tests.support.adapters import write_lora
from tests.support.server import (
    ENDLESS,
    Server,
    Service,
    assert_nothing_is_left,
    eventually,
    fault,
    free_port,
    is_alive,
    listening_hosts,
)

RAY = ("--distributed-executor-backend", "ray")
ONCE = ("--max-restarts", 1)
LOOPBACK = "127.0.0.1"
NO_ROUTE_LOOKUP = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # Else a driver replaces 127.0.0.1 by its outer address.
NO_DNS = {"RES_OPTIONS": "attempts:0"}  # torch's store would ask for its peer's name.
PROMPTS = ["Hello", "A longer prompt, which has more tokens"]


def greedy(server):
    choices = server.complete(PROMPTS, temperature=0, max_tokens=24, ignore_eos=True, logprobs=0).choices
    return [choice.logprobs.tokens for choice in choices]


@pytest.fixture(scope="module")
def one_ranks_tokens(tiny):
    with Server("run", tiny) as server:
        return greedy(server)


@pytest.mark.slow
def test_two_nodes_serve_like_one_rank_and_the_loss_of_one_is_named(tiny, one_ranks_tokens, pytestconfig, tmp_path):
    script, port = pytestconfig.rootpath / "deploy/ray_cluster.sh", free_port()
    secret = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
    settings = secret | NO_DNS | {"RAY_PORT": str(port), "PYTHON": sys.executable}
    driver = secret | NO_ROUTE_LOOKUP | {"RAY_ADDRESS": f"{LOOPBACK}:{port}"}
    faulty = fault(1, "run", "sleep") | {"FAULT_AFTER": str(trigger := tmp_path / "now")}

    def node(name, *words, **variables):
        return Service(*words, "--node-name", name, "--num-cpus", 2, command=[script], **settings, **variables)

    with contextlib.ExitStack() as stack:
        (head := stack.enter_context(node("first", "head", LOOPBACK, **faulty))).wait_for("block forever")
        (second := stack.enter_context(node("second", "worker", LOOPBACK, LOOPBACK))).wait_for("block forever")

        def workers():
            return head.running("cypris_workers") + second.running("cypris_workers")

        with Service("run", tiny, "-tp", 5, *RAY, **driver) as service:
            service.wait_for(
                r"5 rank\(s\) need a CPU each, and the Ray cluster has 4 free \(2 of 2 on node first, 2 of"
            )
            assert (service.process.wait(15), "Traceback" in service.log) == (1, False)

        # Found without its address, with relative paths, and with a stage that spans the nodes.
        found = driver | {"RAY_ADDRESS": "", "RAY_TMPDIR": str(head.temporary)}
        write_lora(tmp_path / "lora", tiny)
        flags = (
            "-tp",
            3,
            "--rank-timeout",
            5,
            "--max-restarts",
            0,
            "--lora-modules",
            f"a={os.path.relpath(tmp_path / 'lora', tiny.parent)}",
        )
        with Server("run", tiny.name, *flags, *RAY, cwd=tiny.parent, **found) as server:
            assert greedy(server) == one_ranks_tokens
            server.model = "a"
            assert greedy(server) != one_ranks_tokens
            trigger.touch()
            with pytest.raises(openai.APIError, match="rank 1 on node first stalled in a step: it is stuck in sleep"):
                greedy(server)
            assert server.process.wait(15) == 1
        trigger.unlink()
        eventually(lambda: not workers())

        with Server("run", tiny, "-tp", 2, "-pp", 2, *RAY, *ONCE, **driver, HF_TOKEN="from the driver") as server:
            assert "ranks [0, 1] on node first, ranks [2, 3] on node second" in server.log
            assert server.wait_for("rank 3 +Loading weights")
            assert {worker.environ()["HF_TOKEN"] for worker in workers()} == {"from the driver"}
            assert listening_hosts(server.tree() + head.tree() + second.tree()) == {LOOPBACK}
            assert greedy(server) == one_ranks_tokens

            workers()[-1].kill()
            server.wait_for("The workers are back")
            eventually(lambda: server.send("/health")[0] == 200)
            assert greedy(server) == one_ranks_tokens and len(workers()) == 4

            tree, stream = server.tree() + workers() + second.tree(), server.complete("Hi", stream=True, **ENDLESS)
            for process in second.tree():
                if process.name() == "raylet":
                    process.kill()
            with pytest.raises(openai.APIError, match=r"the Ray cluster has .* Giving up"):
                list(stream)
            assert re.search("Restarting the workers: .*node second.*\n", server.log.partition("are back")[2])
            assert_nothing_is_left(server, tree)
            assert server.process.wait() == 1

        with Server("run", tiny, *RAY, **driver) as server:
            (worker,) = workers()
            server.running("cypris_engine")[0].kill()
            eventually(lambda: not is_alive(worker))


@pytest.mark.slow
def test_without_a_cluster_a_private_one_comes_and_goes(tiny, one_ranks_tokens):
    with Server("run", tiny, "-pp", 2, *RAY) as server:
        server.running("cypris_workers")[0].kill()
        server.wait_for("The workers are back")
        eventually(lambda: server.send("/health")[0] == 200)
        tree = server.tree()
        assert "raylet" in {process.name() for process in tree}
        assert listening_hosts(tree) == {LOOPBACK}
        assert greedy(server) == one_ranks_tokens
        server.press_control_c()
        assert_nothing_is_left(server, tree)
        assert (server.process.wait(), "Traceback" in server.log) == (0, False)


@pytest.mark.parametrize(
    ("address", "cause"),
    [("FREE", "no Ray cluster answers at RAY_ADDRESS"), ("ray://localhost:10001", "run Cypris on a node")],
)
def test_an_address_that_cannot_work_says_why(tiny, address, cause):
    with Service("engine", tiny, *RAY, RAY_ADDRESS=address.replace("FREE", f"{LOOPBACK}:{free_port()}")) as service:
        service.wait_for(cause)
        assert (service.process.wait(15), "Traceback" in service.log) == (1, False)


def test_a_missing_ray_names_the_extra(tiny, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['ray'] = None")
    with Service("engine", tiny, *RAY, PYTHONPATH=str(tmp_path)) as service:
        service.wait_for(r"pip install 'cypris\[ray\]'")
        assert (service.process.wait(15), "Traceback" in service.log) == (1, False)


@pytest.mark.parametrize(
    ("words", "cause"), [(["worker", LOOPBACK], "usage: "), (["head", LOOPBACK], "Set RAY_AUTH_TOKEN")]
)
def test_the_script_starts_nothing_without_its_addresses_and_a_secret(words, cause, pytestconfig, tmp_path):
    with Service(*words, command=[pytestconfig.rootpath / "deploy/ray_cluster.sh"], HOME=str(tmp_path)) as node:
        assert (node.process.wait(15), cause in node.log) == (2, True)
