"""The dense families' checkpoints as they were published, which is not always how transformers saves them now."""

import json
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from cypris_kernels.packed.layout import Packed
from cypris_proto.errors import StartupError
from tests.support import loaded, packers
from tests.support.families import CASES
from tests.support.families.dense import LONGROPE, PHI
from tests.support.loaded import describe, matrices, open_loader
from tests.support.local_engine import LocalEngine, RanksEngine
from tests.support.models import edit_json, edit_tensors, reference_logprobs, write_tiny_model
from tests.workers.test_models import SCORED, assert_matches, random_prompts


def write_case(folder, family):
    model_type, settings = CASES[family]
    return write_tiny_model(folder, model_type, **settings)


def rename_tensors(folder, rename, extras):
    tensors = load_file(path := folder / "model.safetensors")
    save_file({rename(name): tensor.clone() for name, tensor in tensors.items()} | extras, path)


def assert_scores_match(engine, reference, length=70):
    (result,) = engine.generate(random_prompts(length), 4, SCORED)
    assert result.errors_against(reference_logprobs(reference, result.tokens)).abs().max() < 2e-3


@pytest.mark.parametrize(
    ("rename", "tower"),
    [
        (lambda name: f"language_model.{name}", "vision_tower.vision_model.post_layernorm.weight"),
        (lambda name: name.replace("model.", "model.language_model."), "model.multi_modal_projector.weight"),
    ],
)
def test_gemma_3_beside_a_vision_tower_with_the_keys_of_transformers_4(rename, tower, tmp_path):
    reference = write_case(tmp_path, "gemma 3")
    rename_tensors(tmp_path, rename, {tower: torch.ones(4)})
    text = json.loads((path := tmp_path / "config.json").read_text())
    text = {key: text[key] for key in text if key.endswith(("_size", "_heads", "_layers", "_dim", "window", "scalar"))}
    text |= {"rope_theta": 1e5, "rope_local_base_freq": 100, "rope_scaling": {"rope_type": "linear", "factor": 8}}
    path.write_text(json.dumps({"architectures": ["Gemma3ForConditionalGeneration"], "text_config": text}))
    assert_matches(engine := LocalEngine(tmp_path, dtype="float32"), reference)
    assert engine.description.default_length == 131072


@pytest.mark.parametrize("count", [1, 99])
def test_layer_types_must_name_each_layer(count, tmp_path):
    write_case(tmp_path, "gemma 2")
    edit_json(tmp_path / "config.json", layer_types=["full_attention"] * count)
    with pytest.raises(StartupError, match=f"{count} layer_types, but num_hidden_layers is"):
        open_loader(tmp_path, load_format="dummy")


@pytest.mark.parametrize("window", [-1, 2**31])
def test_a_window_that_cannot_be_served_is_refused_only_if_it_is_used(window, tmp_path):
    write_tiny_model(tmp_path, "qwen2")
    edit_json(tmp_path / "config.json", layer_types=..., max_window_layers=0, sliding_window=window)
    assert open_loader(tmp_path).shard.config.windows == [None, None]
    edit_json(tmp_path / "config.json", use_sliding_window=True)
    with pytest.raises(StartupError, match=f"sliding window of {window} tokens"):
        open_loader(tmp_path)


@pytest.mark.parametrize(
    "scaling",
    [
        {"type": "yarn", "factor": 2, "original_max_position_embeddings": 0},
        {"type": "yarn", "factor": 2, "rope_theta": 1},
        {"type": "linear", "factor": float("inf")},
        {"type": "dynamic", "factor": float("inf")},
    ],
)
def test_rope_that_cannot_be_computed_is_refused_before_loading(scaling, tmp_path):
    write_tiny_model(tmp_path)
    with pytest.raises(StartupError, match=r"--rope-scaling has .* no frequencies"):
        open_loader(tmp_path, rope_scaling=scaling)


@pytest.mark.parametrize(("model_type", "name"), [("llama", "rms_norm_eps"), ("gpt2", "layer_norm_epsilon")])
def test_a_negative_epsilon_is_refused_before_loading(model_type, name, tmp_path):
    write_tiny_model(tmp_path, model_type)
    edit_json(tmp_path / "config.json", **{name: -1.0})
    with pytest.raises(StartupError, match=name):
        open_loader(tmp_path)


def test_gemma_in_float16_runs_in_bfloat16_unless_told_otherwise(tmp_path):
    write_case(tmp_path, "gemma 2")
    edit_json(tmp_path / "config.json", dtype="float16")
    assert describe(open_loader(tmp_path)).dtype == "bfloat16"
    assert describe(open_loader(tmp_path, dtype="half")).dtype == "float16"


@pytest.mark.parametrize(("family", "narrowed"), [("gpt-2", torch.float16), ("gemma 2", torch.bfloat16)])
def test_float32_becomes_float16_on_a_card_only_for_gpt_2(family, narrowed, tmp_path):
    write_case(tmp_path, family)
    with mock.patch.object(loaded, "choose_device", return_value=torch.device("cuda")):
        assert open_loader(tmp_path).setup.dtype == narrowed
        assert open_loader(tmp_path, dtype="bfloat16").setup.dtype == torch.bfloat16
    assert open_loader(tmp_path, device="cpu").setup.dtype == torch.float32


@pytest.mark.parametrize("kind", ["su", "yarn", "longrope"])
def test_phi_3_served_beyond_its_first_length_takes_the_long_factors(kind, tmp_path):
    rope = LONGROPE | {"partial_rotary_factor": 0.75}
    reference = write_tiny_model(tmp_path, "phi3", rope_parameters=rope, original_max_position_embeddings=32, **PHI)
    scaling = {"type": kind, "short_factor": rope["short_factor"], "long_factor": rope["long_factor"]}
    old = {"rope_scaling": scaling, "partial_rotary_factor": 0.75, "sliding_window": 262144}
    edit_json(tmp_path / "config.json", rope_parameters=..., **old)
    assert_scores_match(engine := LocalEngine(tmp_path, dtype="float32"), reference)
    assert [group.window for group in engine.description.layer_groups] == [None]


def test_gpt_2_without_a_prefix_and_with_its_masks(tmp_path):
    reference = write_case(tmp_path, "gpt-2")
    rename_tensors(tmp_path, lambda name: name.removeprefix("transformer."), {"h.0.attn.bias": torch.ones(1, 1, 8, 8)})
    assert_scores_match(LocalEngine(tmp_path, dtype="float32"), reference)
    assert describe(open_loader(tmp_path, max_model_len=1000)).longest_length == 512
    with pytest.raises(StartupError, match="this model has no RoPE"):
        open_loader(tmp_path, rope_theta=1e6)


@pytest.mark.parametrize("family", ["command-r+", "phi-4-mini", "persimmon", "gemma 3", "gpt-2"])
@pytest.mark.parametrize("ranks", [1, 2])
def test_gptq_with_act_order_and_stray_biases(family, ranks, tmp_path):
    reference, changes = write_case(tmp_path, family), {}
    for path, layer in reference.named_modules():
        turned = isinstance(layer, transformers.Conv1D)
        if (turned or isinstance(layer, torch.nn.Linear)) and path != "lm_head":
            weight = layer.weight.T if turned else layer.weight
            parts, values = packers.gptq(order="shared")(*weight.shape)
            weight.copy_(values)
            parts["bias"] = torch.zeros(len(weight)) if layer.bias is None else layer.bias
            changes |= {f"{path}.{suffix}": part.contiguous() for suffix, part in parts.items()} | {
                f"{path}.weight": None
            }
    edit_tensors(tmp_path, changes)
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "gptq", "bits": 4, "group_size": 32})
    assert_scores_match(engine := RanksEngine(tmp_path, ranks, dtype="float32"), reference)
    assert sum(isinstance(matrix, Packed) for matrix in matrices(engine.model)) >= 8


def test_a_missing_tensor_has_the_name_that_the_file_would_give_it(tmp_path):
    write_case(tmp_path, "persimmon")
    edit_tensors(tmp_path, {"model.layers.1.self_attn.query_key_value.bias": None})
    with pytest.raises(StartupError, match=r"lacks model\.layers\.1\.self_attn\.query_key_value\.bias$"):
        open_loader(tmp_path)
