"""DeepSeek's checkpoints as they are published, and the latent cache under the memory options."""

import json

import pytest
import torch
import transformers
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from cypris_kernels.packed.layout import Packed
from cypris_proto.errors import StartupError
from tests.support import packers
from tests.support.families.latent import V3
from tests.support.loaded import matrices, offload_on_a_cpu, open_loader
from tests.support.local_engine import SMALL, LocalEngine, RanksEngine
from tests.support.models import edit_json, edit_tensors, reference_logprobs, write_tiny_model
from tests.workers.test_memory_options import GREEDY, errors, prompt_of

REAL_HEADS = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
FORMATS = {
    "fp8 blocks": (
        packers.eight_bits(torch.float8_e4m3fn, (128, 128), "weight_scale_inv"),
        {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    ),
    "gptq": (packers.gptq(order="own"), {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True}),
    "awq": (packers.awq(), {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"}),
}


def write_v3(folder, **settings):
    return write_tiny_model(folder, "deepseek_v3", **V3 | settings)


def quantize(folder, packer):
    """Returns transformers' model with the weights that the files then stand for."""
    plain, packed = load_file(path := folder / "model.safetensors"), {}
    for name, tensor in list(plain.items()):
        if "_proj" in name:
            parts, plain[name] = packer(*tensor.shape)
            packed |= {name.removesuffix("weight") + suffix: part.contiguous() for suffix, part in parts.items()}
        else:
            packed[name] = tensor
    save_file({name: tensor.float().contiguous() for name, tensor in plain.items()}, path)
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    path.unlink()  # The model may have it mapped.
    save_file(packed, path)
    return reference


@pytest.mark.parametrize(("name", "ranks"), [("fp8 blocks", 1), ("fp8 blocks", 3), ("gptq", 2), ("awq", 1)])
def test_quantized_checkpoints_with_a_layer_that_predicts_further(name, ranks, tmp_path):
    packer, settings = FORMATS[name]
    write_v3(tmp_path, **REAL_HEADS, hidden_size=160, q_lora_rank=160, num_hidden_layers=2)
    reference = quantize(tmp_path, packer)
    further = {f"self_attn.q_a_proj.{suffix}": part.contiguous() for suffix, part in packer(160, 160)[0].items()}
    further |= {"enorm.weight": torch.ones(160), "shared_head.head.weight": torch.ones(8, 160)}
    edit_tensors(tmp_path, {f"model.layers.2.{key}": tensor for key, tensor in further.items()})
    edit_json(tmp_path / "config.json", quantization_config=settings)
    engine = RanksEngine(tmp_path, ranks, dtype="float32")
    assert errors(engine, reference, prompt_of(60))[0].max() < 5e-3
    assert all(isinstance(weight, Packed) for weight in matrices(engine.model.model.layers))


def test_a_layer_beyond_those_that_predict_further_is_refused(tmp_path):
    write_v3(tmp_path)
    edit_json(tmp_path / "config.json", num_hidden_layers=1)
    with pytest.raises(StartupError, match=r"does not account for: model\.layers\.2\."):
        open_loader(tmp_path)


def test_v2_takes_yarns_scale_on_all_lanes_from_its_published_keys(tmp_path):
    """It has the effect of larger queries."""
    rope = V3["rope_parameters"] | {"mscale": 0.707, "mscale_all_dim": 0.707}
    same = {key: value for key, value in rope.items() if "mscale" not in key} | {"attention_factor": 1.0}
    reference = write_tiny_model(tmp_path, "deepseek_v2", **V3 | {"rope_parameters": same})
    for layer in reference.model.layers:
        layer.self_attn.q_b_proj.weight *= 1.098011**2  # 1 + 0.1 * 0.707 * ln(4)
    scaling = {key.removeprefix("rope_"): value for key, value in rope.items() if key != "rope_theta"}
    edit_json(tmp_path / "config.json", rope_parameters=..., head_dim=..., rope_theta=10000, rope_scaling=scaling)
    assert errors(LocalEngine(tmp_path, dtype="float32"), reference, prompt_of(60))[0].max() < 1e-3


@pytest.mark.parametrize("layout", [(1, 1), (2, 2)], ids=str)
def test_evicted_latents_return_from_the_swap_space(layout, tmp_path):
    reference = write_v3(tmp_path)
    engine = RanksEngine(tmp_path, *layout, sizes=replace(SMALL, pages=8, host_pages=32), dtype="float32")
    for turn in range(2):
        for seed in range(2):
            error, result = errors(engine, reference, prompt_of(100, seed), GREEDY)
            assert error.max() < 1e-3 and result.cached_tokens == 96 * turn
    assert engine.description.ranks[0].memory.per_cached_token == -(-3 // layout[1]) * (32 + 8) * 4


def test_an_fp8_cache_takes_a_byte_for_each_lane_and_costs_little(tmp_path):
    """Without experts, whose choice a rounding can change."""
    reference = write_v3(tmp_path, first_k_dense_replace=3)
    engine = LocalEngine(tmp_path, dtype="float32", kv_cache_dtype="fp8")
    (result,) = engine.generate([prompt_of(60)], 20, GREEDY)
    logprobs = reference_logprobs(reference, result.tokens)
    assert 1e-3 < result.errors_against(logprobs).abs().median() < 0.1 * logprobs.std()
    assert engine.description.ranks[0].memory.per_cached_token == 3 * (32 + 8)


@pytest.mark.parametrize("q_lora_rank", [48, None])
def test_offloaded_weights_arrive_in_their_order(q_lora_rank, tmp_path, monkeypatch):
    reference = write_v3(tmp_path, q_lora_rank=q_lora_rank)
    offload_on_a_cpu(monkeypatch, 2**30)
    engine = LocalEngine(tmp_path, dtype="float32")
    assert engine.description.ranks[0].memory.offloaded
    assert errors(engine, reference, prompt_of(60))[0].max() < 1e-3


@pytest.mark.parametrize(
    ("key", "value"),
    [("kv_lora_rank", 1024), ("qk_rope_head_dim", 7), ("topk_method", "hash"), ("scoring_func", "exp")],
)
def test_a_config_that_cannot_be_served_names_its_key(key, value, tmp_path):
    config = transformers.AutoConfig.for_model("deepseek_v3", **V3).to_dict()
    (tmp_path / "config.json").write_text(json.dumps(config | {key: value}))
    with pytest.raises(StartupError, match=key):
        open_loader(tmp_path, load_format="dummy")
