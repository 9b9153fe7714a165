"""Quantized checkpoints that made other servers die with a KeyError, through the real processes."""

import pytest
import torch

from tests.support import packers
from tests.support.models import edit_tensors, reference_logprobs
from tests.support.server import START_SECONDS, Server, Service

DOWN = "model.layers.1.mlp.down_proj"
MISLABELLED = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True, "is_marlin_format": True}


def write_gptq(folder):
    return packers.write_quantized(folder, packers.with_zero_bias(packers.gptq(order="shared")), MISLABELLED)


def test_gptq_with_stray_biases_beside_a_marlin_copy_under_a_marlin_flag(tmp_path):
    packers.write_quantized(tmp_path, packers.marlin(32), None)
    (tmp_path / "model.safetensors").rename(tmp_path / "autogptq_model.safetensors")
    reference = write_gptq(tmp_path)
    (tmp_path / "model.safetensors").rename(tmp_path / "gptq_model-4bit-32g.safetensors")
    prompt = list(range(40, 70))
    with Server("run", tmp_path, "-q", "marlin", "--dtype", "float32") as server:
        ours = server.complete(prompt, max_tokens=0, echo=True, logprobs=0).choices[0].logprobs.token_logprobs
        log = server.log
    theirs = reference_logprobs(reference, prompt).gather(1, torch.tensor(prompt[1:])[:, None])
    assert ours[1:] == pytest.approx(theirs.flatten().tolist(), abs=1e-3)
    assert "--quantization marlin is a hint, and the tensors decide" in log
    assert "Skipping autogptq_model.safetensors" in log and "KiB of GPTQ 4-bit" in log


def cut_short(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-20])


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda folder: edit_tensors(folder, {f"{DOWN}.bias": torch.ones(128)}), f"{DOWN}.bias (model.safetensors)"),
        (lambda folder: edit_tensors(folder, {f"{DOWN}.qzeros": None}), f"model.safetensors lacks {DOWN}.qzeros"),
        (cut_short, "model.safetensors is cut short: it ends before model.norm.weight does"),
    ],
    ids=["stray", "missing", "cut short"],
)
def test_a_damaged_checkpoint_fails_at_start_up_naming_file_and_tensor(damage, cause, tmp_path):
    write_gptq(tmp_path)
    damage(tmp_path)
    with Service("run", tmp_path) as service:
        assert service.process.wait(START_SECONDS) == 1
        assert cause in service.log and "Traceback" not in service.log
