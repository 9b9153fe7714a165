"""`cypris plan`, as a user runs it."""

import json
import os
import re
import socket
import subprocess

import pytest

from cypris_proto.byte_sizes import GIB
from cypris_workers.random_checkpoint import describe_format
from cypris_workers.random_checkpoint.shapes import SHAPES
from tests.support.mock_hub import downloads, mock_hub
from tests.support.server import CYPRIS, Server

QWEN_72B_AWQ = {
    "architectures": ["Qwen2ForCausalLM"],
    "model_type": "qwen2",
    "vocab_size": 152064,
    "hidden_size": 8192,
    "intermediate_size": 29696,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 32768,
    "use_sliding_window": False,
    "torch_dtype": "float16",
    "quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"},
}
# Scripts rely on these.
FIELDS = """model assumed_weights assumed_cards fits problem architecture parameters dtype pipeline_parallel_size
    max_model_len max_num_seqs
    max_num_batched_tokens block_size kv_pages kv_tokens swap_pages swap_tokens ranks wanted_model_len remedies
    estimated_tensor_parallel_size notes warnings"""
RANK_FIELDS = "share device weights buffers context kv_cache total available offloaded swap_space"
LONG_CONTEXT = "-q awq --max-model-len 100000 --gpu-memory-utilization 0.95 --gpu-memory 24GiB"


def plan(model, flags="", **variables):
    command = [*CYPRIS, "plan", model, *flags.split()]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)
    assert "Traceback" not in result.stderr, result.stderr
    return result


def write_config(path, config):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(config))
    return path


def test_qwen_72b_fits_100000_tokens_on_four_cards_of_24_gib(tmp_path):
    write_config(tmp_path / "Qwen/72B/config.json", QWEN_72B_AWQ)
    for name in ("model.safetensors", "tokenizer.json"):
        (tmp_path / "Qwen/72B" / name).write_text("large")
    with mock_hub(tmp_path) as hub:
        variables = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "0"}
        result = plan("Qwen/72B", f"{LONG_CONTEXT} --tensor-parallel-size 4 --json", **variables)
        assert downloads(hub) == ["config.json"]
    whole = json.loads(result.stdout)
    assert (result.returncode, whole["fits"], whole["assumed_weights"], whole["remedies"]) == (0, True, True, [])
    assert whole["kv_tokens"] >= whole["max_model_len"] == 100000 and "YaRN" in result.stderr
    assert [rank["total"] <= rank["available"] <= 0.95 * 24 * GIB for rank in whole["ranks"]] == [True] * 4
    # The checkpoint's files have 41.6 GB. In memory a zero point takes a byte, and not half of one.
    assert sum(rank["weights"] for rank in whole["ranks"]) == pytest.approx(41.6e9, rel=0.01)

    config = write_config(tmp_path / "quarter.json", SHAPES["qwen2.5-72b-quarter"] | describe_format("awq"))
    (alone,) = json.loads(plan(config, f"{LONG_CONTEXT} --json").stdout)["ranks"]
    assert 4 * alone["weights"] == sum(rank["weights"] for rank in whole["ranks"])


@pytest.mark.slow
def test_what_does_not_fit_exits_with_1_and_its_remedies_work(tmp_path):
    write_config(tmp_path / "config.json", SHAPES["llama-8b"])
    flags = "--gpu-memory 20G --max-model-len 32768"
    refused = plan(tmp_path, f"{flags} --json")
    refusal = json.loads(refused.stdout)
    assert (refused.returncode, refusal["fits"]) == (1, False) and "32768 does not fit" in refusal["problem"]
    assert (list(refusal), list(refusal["ranks"][0])) == (FIELDS.split(), RANK_FIELDS.split())
    (offload,) = [" ".join(words) for words in refusal["remedies"] if words[0] == "--cpu-offload-gb"]
    accepted = plan(tmp_path, f"{flags} {offload}")
    assert accepted.returncode == 0, accepted.stdout
    for text in ("It fits, with a context of 32768", "assumed from the config", "on the host: weights", "20.00 GiB"):
        assert text in accepted.stdout


def test_the_plan_is_that_of_a_real_start_and_binds_no_port(tiny):
    flags = "--device cpu --kv-cache-memory 1MiB --kv-cache-dtype fp8 --max-num-seqs 8 --swap-space 0.001"
    with socket.create_server(("127.0.0.1", 0)) as busy, Server("run", tiny, *flags.split()) as server:
        printed = plan(tiny, f"{flags} --port {busy.getsockname()[1]} --api-key key --enable-prefix-caching").stdout
        logged = server.log

    def sizes(text):
        return re.findall(r"^  (?!available)(\S.*?) +(\d+\.\d\d)$", text, re.MULTILINE)

    assert sizes(printed) == sizes(logged) and len(sizes(printed)) > 5
    assert "this machine's CPU" in printed and "assumed" not in printed
    assert all("The context is 8192 tokens" in text for text in (printed, logged))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--gpu-memory 24", "such as 24GiB"),
        ("--gpu-memory 24G,16G -tp 3", "has 2 sizes"),
        ("--gpu-memory 24G --device cpu", "--device is cpu"),
        ("--port web", "--port"),
        ("--json", "/no/model does not exist"),
    ],
)
def test_refusals(flags, cause):
    result = plan("/no/model", flags)
    assert (result.returncode, result.stdout) == (1, "") and cause in result.stderr
