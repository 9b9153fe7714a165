import json
import shlex
import subprocess

import peft
import pytest
from transformers import AutoModelForCausalLM

from cypris.bench.workloads import WORKLOADS, scripts
from cypris_proto.errors import StartupError
from cypris_workers.random_checkpoint import write_checkpoint
from cypris_workers.random_checkpoint.loras import write_random_lora
from cypris_workers.random_checkpoint.shapes import SHAPES
from tests.support.loaded import load, open_loader, weights_of
from tests.support.server import CYPRIS, Server, free_port


def test_bench_writes_a_checkpoint_then_launches_and_times_a_server(tmp_path):
    subprocess.run([*CYPRIS, "bench", "checkpoint", "tiny", tmp_path, "--format", "BF16"], check=True)
    port = str(free_port())
    server = shlex.join([*CYPRIS, "run", str(tmp_path), "--port", port, "--device", "cpu"])
    bench = [*CYPRIS, "bench", "cpu-batch", "--port", port]

    ready, figures = map(json.loads, subprocess.check_output([*bench, "--launch", server]).splitlines())
    assert ready["ready_s"] > 0
    assert figures.pop("workload") == "cpu-batch"
    assert figures.keys() == {"output_tok_s", "ttft_ms", "tpot_ms"} and min(figures.values()) > 0

    afterwards = subprocess.run(bench, capture_output=True, text=True)
    assert (afterwards.returncode, f"no answer from http://127.0.0.1:{port}" in afterwards.stderr) == (1, True)


@pytest.mark.slow
def test_bench_writes_adapters_and_spreads_its_users_over_them(tmp_path):
    write_checkpoint("tiny", base := tmp_path / "base", "bf16")
    modules = subprocess.check_output([*CYPRIS, "bench", "adapters", "tiny", tmp_path, "--count", "3"], text=True)
    adapted = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), tmp_path / "lora-3")
    assert sum(bool(weight.any()) for name, weight in adapted.named_parameters() if "lora_B" in name) == 2 * 7

    with Server("run", base, "--lora-modules", *modules.split()) as server:
        bench = [*CYPRIS, "bench", "cpu-batch", "--url", server.url, "--adapters"]
        assert json.loads(subprocess.check_output([*bench, "2"]))["output_tok_s"] > 0
        assert (
            "--adapters is 4, and /v1/models lists 3"
            in subprocess.run([*bench, "4"], capture_output=True, text=True).stderr
        )


def test_users_take_the_models_in_turn_and_send_the_same_requests():
    spread, alone = (scripts(WORKLOADS["chat"], models, "chat") for models in (["a", "b", "c"], ["base"]))
    assert [{body["model"] for body in user} for user in spread[:4]] == [{"a"}, {"b"}, {"c"}, {"a"}]
    assert [[body | {"model": "base"} for body in user] for user in spread] == alone


def test_a_real_adapter_is_never_overwritten(tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(StartupError, match="holds other files"):
        write_random_lora("tiny", tmp_path, 16, 1)


@pytest.mark.parametrize("weight_format", ["awq", "q8_0"])
def test_a_qwen2_shape_is_written_with_its_biases(weight_format, tmp_path, monkeypatch):
    small = {"num_hidden_layers": 1, "hidden_size": 256, "intermediate_size": 256, "vocab_size": 512}
    monkeypatch.setitem(SHAPES, "small", SHAPES["qwen2.5-72b-quarter"] | small)
    write_checkpoint("small", tmp_path, weight_format)
    description, model = load(tmp_path)
    assert description.architecture == "Qwen2ForCausalLM"
    assert 0.015 < weights_of(model)["model.layers.0.self_attn.k_proj.bias"].float().std() < 0.025


def test_a_real_model_is_never_overwritten(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    refusal = subprocess.run([*CYPRIS, "bench", "checkpoint", "tiny", tmp_path], capture_output=True, text=True)
    assert (refusal.returncode, "holds other files" in refusal.stderr) == (1, True)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("config.json", "{}")]


@pytest.mark.parametrize("weight_format", ["gptq", "awq", "w4a16", "fp8", "q8_0", "q4_k_m"])
def test_each_format_replaces_the_last_and_loads_packed_with_plausible_weights(weight_format, tmp_path):
    write_checkpoint("tiny", tmp_path, "bf16")
    plain = load(tmp_path)[0].ranks[0].memory.weights
    write_checkpoint("tiny", tmp_path, weight_format)
    description, model = load(tmp_path)
    assert description.ranks[0].memory.weights < plain and open_loader(tmp_path).text().tokenizer.chat_template
    for name, weight in weights_of(model).items():
        if weight.dim() == 2:
            assert abs(weight.float().mean()) < 1e-3 and 0.019 < weight.float().std() < 0.022, name
