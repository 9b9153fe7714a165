"""Two real engines behind two frontends, as one engine joins late and the other is killed."""

import secrets
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families

from cypris_proto.engine_messages import STATUS_SECONDS
from tests.support.adapters import greedy_tokens, write_lora
from tests.support.server import Server, Service, eventually

pytestmark = pytest.mark.cluster

ADMIN = {"authorization": "Bearer boss"}
PROMPT = list(range(20, 70))


def by_engine(server, name):
    families = text_string_to_metric_families(server.send("/metrics")[2])
    samples = [sample for family in families for sample in family.samples if sample.name == f"cypris:{name}"]
    return {sample.labels["engine"]: sample.value for sample in samples}


def tuned_answers(server):
    """The answers to one prompt under salts enough to reach each replica that has the adapter, and how many did."""
    before, fields = by_engine(server, "generation_tokens_total"), {"temperature": 0, "max_tokens": 8, "logprobs": 0}
    body = {"model": "tuned", "prompt": [PROMPT], "ignore_eos": True, "return_tokens_as_token_ids": True} | fields
    replies = [server.send("/v1/completions", body | {"cache_salt": secrets.token_hex()})[2] for _ in range(12)]
    after = by_engine(server, "generation_tokens_total")
    answers = {tuple(reply["choices"][0]["logprobs"]["tokens"]) for reply in replies}
    return answers, sum(after[name] > count for name, count in before.items())


def check_affinity(one, two):
    chats = [[30 + number, *range(40, 140)] for number in range(10)]
    for chat in chats:
        one.complete(chat, max_tokens=1)
    time.sleep(STATUS_SECONDS)
    two.send("/metrics")  # By its answer, each engine has passed the marks on.
    assert {two.complete(chat + PROMPT, max_tokens=1).usage.prompt_tokens_details.cached_tokens for chat in chats} == {
        96
    }
    assert by_engine(one, "prompt_tokens_total") == by_engine(two, "prompt_tokens_total")


def check_kobolds_abort(one, two):
    keys = [{"genkey": f"KCPP{number}"} for number in range(2)]
    story = {"prompt": "Hi", "max_length": 30000, "ban_eos_token": True}
    with ThreadPoolExecutor() as pool:
        calls = [pool.submit(one.send, "/api/v1/generate", story | key) for key in keys]
        eventually(lambda: list(by_engine(two, "num_requests_running").values()) == [1, 1])
        for key in keys:
            eventually(lambda key=key: two.send("/api/extra/generate/check", key)[2]["results"][0]["text"])
            two.send("/api/extra/abort", key)
        assert [call.result()[2]["results"][0]["finish_reason"] for call in calls] == [None, None]


def stored_on_both(server):
    """A response's path for each engine's life."""
    paths = {}
    while len(paths) < 2:
        response_id = server.send("/v1/responses", {"input": "Hi", "max_output_tokens": 16})[2]["id"]
        paths[response_id[5:13]] = f"/v1/responses/{response_id}"
    return paths.values()


def test_two_replicas_act_as_one_through_a_join_and_a_restart(tiny, tmp_path):
    tokens = greedy_tokens(write_lora(tmp_path / "lora", tiny), PROMPT, 8)
    wanted, addresses = {tuple(f"token_id:{token}" for token in tokens)}, [f"ipc://{tmp_path}/{n}" for n in "ab"]
    engine = ("engine", tiny, "--enable-lora", "--chat-template", "{{ messages[0].content }}", "--engine")
    frontend = ("frontend", "--engine", addresses[0], "--engine", addresses[1], "--admin-key", "boss")
    with Service(*engine, addresses[0]) as first, Server(*frontend) as one, Server(*frontend) as two:
        assert one.send("/v1/lora/load", {"name": "tuned", "path": f"{tmp_path}/lora"}, ADMIN)[0] == 200
        assert tuned_answers(two) == (wanted, 1)
        with Service(*engine, addresses[1]) as second:
            second.wait_for("Loaded the LoRA adapter 'tuned'")
            eventually(lambda: tuned_answers(two) == (wanted, 2))
            check_affinity(one, two)
            check_kobolds_abort(one, two)
            paths = stored_on_both(one)
            assert [two.send(path)[0] for path in paths] == [200, 200]

            first.running("cypris_engine")[0].kill()
            assert one.complete(PROMPT).choices
            first.wait_for("(?s)Loaded the LoRA adapter 'tuned'.*Loaded the LoRA adapter 'tuned'")
            eventually(lambda: tuned_answers(one) == (wanted, 2))
            assert sorted(two.send(path)[0] for path in paths) == [200, 404]
            assert two.send("/v1/lora/unload?lora_name=tuned", None, ADMIN, "DELETE")[0] == 200
            assert all("Unloaded the LoRA adapter" in each.log for each in (first, second))
            assert one.send("/v1/models/tuned")[0] == 404
        assert "Traceback" not in one.log + two.log + first.log
