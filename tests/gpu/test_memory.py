"""The memory plan against real servers. These need the card to themselves, so they cannot run side by side."""

import json
import random
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from cypris_workers.random_checkpoint import write_checkpoint
from tests.support.eagle import write_head
from tests.support.server import CYPRIS, Server

pytestmark = pytest.mark.gpu

MIB = 2**20
LENGTH = ("--max-model-len", 20480)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its buffers are large beside its weights, which is hardest on the plan."""
    write_checkpoint("qwen3-0.6b", folder := tmp_path_factory.mktemp("qwen"), "gptq")
    return folder


def used_bytes():
    free, total = torch.cuda.mem_get_info()
    return total - free


def serve(*words):
    return Server("run", *words, "--disable-log-requests", CYPRIS_DEVICE="cuda")


def plan(*words):
    return json.loads(subprocess.check_output([*CYPRIS, "plan", *map(str, words), "--json"]))


def load_fully(server):
    """Every row and token of a step, with all that takes memory: penalties, truncation and both kinds of score."""
    rng = random.Random(0)
    fields = {"top_p": 0.9, "repetition_penalty": 1.1, "logprobs": 20, "ignore_eos": True, "max_tokens": 48}
    requests = [{"prompt": rng.choices(range(300, 30000), k=20000), "n": 128} for _ in range(3)]
    requests += [{"prompt": rng.choices(range(300, 30000), k=2500), "echo": True} for _ in range(2)]
    with ThreadPoolExecutor(len(requests)) as pool:
        replies = list(pool.map(lambda request: server.complete(**request, **fields), requests))
    assert [reply.usage.completion_tokens for reply in replies] == [48 * request.get("n", 1) for request in requests]


@pytest.mark.parametrize("kind", ["plain", "eager", "adapters", "draft model", "eagle3"])
def test_a_start_takes_what_was_planned_and_load_takes_no_more(model, kind, tmp_path):
    flags = ["--kv-cache-memory", "3GiB", *{"eager": ["--enforce-eager"], "adapters": ["--enable-lora"]}.get(kind, [])]
    if kind in ("draft model", "eagle3"):
        drafter = write_head(model, tmp_path, 32000) if kind == "eagle3" else model
        flags = ["--kv-cache-memory", "6GiB", "--speculative-model", drafter, "--fixed-draft-length"]
    planned, before = plan(model, *LENGTH, *flags, "--gpu-memory", "24GiB")["ranks"][0]["total"], used_bytes()
    with serve(model, *LENGTH, *flags) as server:
        started = used_bytes() - before
        load_fully(server)
        loaded = used_bytes() - before
    print(f"MiB planned {planned // MIB}, at the start {started // MIB}, after load {loaded // MIB}")
    assert 0.95 * planned < started <= loaded <= planned


def test_all_of_the_card_can_be_used(model):
    total = torch.cuda.mem_get_info()[1]
    planned = plan(model, *LENGTH, "-gmu", 1.0, "--gpu-memory", total - used_bytes())["kv_tokens"]
    with serve(model, *LENGTH, "-gmu", 1.0) as server:
        load_fully(server)
        print(f"{(total - used_bytes()) // MIB} MiB stayed free")
        assert used_bytes() > 0.98 * total
        assert abs(int(re.search(r"KV cache \(([\d,]+)", server.log)[1].replace(",", "")) / planned - 1) < 0.05


def test_two_servers_share_the_card(model):
    """They start at once."""
    total, before = torch.cuda.mem_get_info()[1], used_bytes()
    first, second = (serve(model, *LENGTH, "-gmu", 0.45) for _ in range(2))
    with first, second, ThreadPoolExecutor(2) as pool:
        list(pool.map(load_fully, (first, second)))
        assert 0.85 * total < used_bytes() - before <= 0.9 * total


def test_a_full_card_is_handed_on_after_a_crash_and_a_switch(model):
    def context():
        return server.send("/v1/models")[2]["data"][0]["max_model_len"]

    with serve(model, *LENGTH, "--admin-key", "admin") as server:
        before, admin = context(), {"x-api-key": "admin"}
        for module in ("cypris_workers", "cypris_engine"):
            fields = {"n": 8, "max_tokens": 4000, "ignore_eos": True, "stream_options": {"include_usage": True}}
            stream = server.complete("Hi", stream=True, **fields)
            next(stream)
            server.running(module)[0].kill()
            assert list(stream)[-1].usage.completion_tokens == 8 * 4000
            assert context() == before
        assert server.log.count("Restarting") == 2
        assert server.send("/v1/model/unload", headers=admin, method="DELETE")[0] == 200
        options = f"model: {model}\nmax_model_len: {LENGTH[1]}".encode()
        assert server.send("/v1/model/load", options, admin, seconds=300)[0] == 200
        assert context() == before and server.complete("Hi", ignore_eos=True).usage.completion_tokens == 16
