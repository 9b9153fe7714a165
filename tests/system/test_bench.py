import json
import shlex
import subprocess

import pytest

from cypris_workers.random_checkpoint import write_checkpoint
from cypris_workers.random_checkpoint.shapes import SHAPES
from tests.support.loaded import load, open_loader, weights_of
from tests.support.server import CYPRIS, free_port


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
