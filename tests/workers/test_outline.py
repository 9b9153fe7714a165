"""A plan without the weights, against the same plan with checkpoints that were really written."""

import json
import os
import shutil

import pytest
import torch
from gguf import GGMLQuantizationType as Type
from huggingface_hub import constants

from cypris_proto.byte_sizes import GIB
from cypris_proto.config import EngineConfig, LogConfig, ModelConfig, ParallelConfig
from cypris_proto.description import Device
from cypris_proto.errors import StartupError
from cypris_proto.launch import PlanLaunch
from cypris_workers.checkpoint.gguf import remote
from cypris_workers.checkpoint.gguf.header import read_header
from cypris_workers.planning import forecast as planning
from cypris_workers.runner.memory import CUDA_CONTEXT
from tests.support import packers
from tests.support.forecast import outline
from tests.support.gguf_files import write_gguf
from tests.support.loaded import describe, open_loader
from tests.support.mock_hub import downloads, mock_hub, use_hub
from tests.support.models import edit_json, write_tiny_model
from tests.support.packers import EVEN, awq, bitsandbytes, eight_bits, gptq, pack_quantized, write_quantized

FP8, INT8 = torch.float8_e4m3fn, torch.int8
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True, "desc_act": False}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "gemm"}
BNB = {"quant_method": "bitsandbytes", "load_in_4bit": True, "load_in_8bit": False, "llm_int8_skip_modules": None}
TOKENS = {"num_bits": 8, "strategy": "token", "dynamic": True}


def except_for(name, packer):
    return {name: None, "": packer}


def half_scales(packer):
    """llm-compressor saves them in the model's type."""

    def pack(rows, inputs):
        parts, weights = packer(rows, inputs)
        return parts | {"weight_scale": parts["weight_scale"].half()}, weights

    return pack


def scheme(target="Linear", activations=None, **weights):
    return {"targets": [target], "weights": weights, "input_activations": activations}


def compressed(packing, *schemes, ignore=("lm_head",)):
    groups = {f"group_{index}": each for index, each in enumerate(schemes)}
    return {"quant_method": "compressed-tensors", "format": packing, "config_groups": groups, "ignore": ignore}


CASES = {
    "plain, tied": ({}, None, EVEN | {"tie_word_embeddings": True}),
    **{f"gptq, {bits} bits": (gptq(bits), GPTQ | {"bits": bits}) for bits in (2, 3, 4, 8)},
    "gptq, asymmetric": (gptq(2, 64, False), GPTQ | {"bits": 2, "group_size": 64, "sym": False}),
    "gptq, act-order": (gptq(4, 128, order="shared"), GPTQ | {"group_size": 128, "desc_act": True}),
    "gptq, static groups": (gptq(), GPTQ | {"desc_act": True, "static_groups": True}),
    "gptq, per channel with head": (gptq(4, -1), GPTQ | {"group_size": -1, "lm_head": True}, EVEN, ["lm_head"]),
    "gptq, dynamic": (
        {"q_proj": gptq(8, 64), **except_for("up_proj", gptq())},
        GPTQ | {"dynamic": {r"+:.*\.q_proj": {"bits": 8, "group_size": 64}, r"-:.*\.up_proj": {}}},
    ),
    "gptq, some modules": ({"o_proj": gptq()}, GPTQ | {"modules_in_block_to_quantize": [["self_attn.o_proj"]]}),
    "marlin": (packers.marlin(64), GPTQ | {"checkpoint_format": "marlin", "group_size": 64}),
    "marlin, per channel": (packers.marlin(-1), {"quant_method": "marlin", "group_size": -1}),
    "awq": (except_for("k_proj", awq()), AWQ | {"modules_to_not_convert": ["k_proj"]}, EVEN | {"attention_bias": True}),
    "awq, symmetric": (awq(symmetric=True), AWQ | {"zero_point": False}),
    "qqq": (packers.qqq(64), {"quant_method": "qqq", "wbits": 4, "group_size": 64}),
    "qqq, per channel": (packers.qqq(-1), {"quant_method": "qqq", "wbits": 4, "group_size": -1}),
    "w4a16, asymmetric act-order with head": (
        pack_quantized(4, 64, False, "shared"),
        compressed("pack-quantized", scheme(num_bits=4, group_size=64, symmetric=False, actorder="group"), ignore=[]),
        EVEN,
        ["lm_head"],
    ),
    "w8a8": (half_scales(eight_bits(INT8)), compressed("int-quantized", scheme(activations=TOKENS, num_bits=8))),
    "schemes by layer": (
        {"o_proj": None, "gate_proj": half_scales(eight_bits(FP8, (64, 64))), "": pack_quantized()},
        compressed(
            "mixed-precision",
            scheme(num_bits=4, group_size=32),
            scheme("re:.*gate_proj", TOKENS, type="float", block_structure=[64, 64]),
            ignore=["lm_head", "re:.*o_proj"],
        ),
    ),
    "fp8, per tensor": (
        except_for("1.mlp.up_proj", eight_bits(FP8, (None, None), static=True)),
        {"quant_method": "fp8", "ignored_layers": ["lm_head", "model.layers.1.mlp.up_proj"]},
    ),
    "fp8, blocks": (
        eight_bits(FP8, (128, 128), "weight_scale_inv"),
        {"quant_method": "fp8", "weight_block_size": [128, 128]},
    ),
    "fp8, fbgemm": (
        except_for("v_proj", eight_bits(FP8)),
        {"quant_method": "fbgemm_fp8", "modules_to_not_convert": ["v_proj"]},
    ),
    "nf4": (bitsandbytes(nested=True), BNB | {"bnb_4bit_use_double_quant": True}),
    "fp4": (except_for("v_proj", bitsandbytes("fp4")), BNB | {"llm_int8_skip_modules": ["lm_head", "v_proj"]}),
    "bitsandbytes int8": (packers.bitsandbytes_int8, BNB | {"load_in_4bit": False, "load_in_8bit": True}),
}


def assert_assumed_is_real(folder, width=1, **options):
    real, assumed = outline(folder, width, **options), outline(folder / "config.json", width, **options)
    assert (real.assumed_weights, assumed.assumed_weights) == (False, True)
    assert assumed.model == real.model
    return real.model.ranks[0].memory.weights


@pytest.mark.parametrize("case", CASES)
def test_the_config_tells_what_the_files_would(case, tmp_path):
    write_quantized(tmp_path, *CASES[case])
    assert assert_assumed_is_real(tmp_path) == describe(open_loader(tmp_path)).ranks[0].memory.weights
    assert_assumed_is_real(tmp_path, width=2)


@pytest.mark.parametrize(
    ("packer", "name", "settings"),
    [
        (gptq(8, 64), "quantize_config.json", {"bits": 8, "group_size": 64}),
        (awq(64), "quant_config.json", {"w_bit": 4, "q_group_size": 64, "zero_point": True, "version": "GEMM"}),
        (packers.squeezellm, "quant_config.json", {"wbits": 4}),
    ],
)
def test_side_files_that_name_no_method(packer, name, settings, tmp_path):
    write_quantized(tmp_path, packer, None)
    (tmp_path / name).write_text(json.dumps(settings))
    assert_assumed_is_real(tmp_path)


def test_quantizing_at_load(tmp_path):
    write_tiny_model(tmp_path, **EVEN)
    nf4, fp8, plain = (assert_assumed_is_real(tmp_path, quantization=name) for name in ("bitsandbytes", "fp8", "none"))
    assert nf4 < fp8 < plain


def test_a_download_that_is_not_complete_goes_by_the_config(tmp_path):
    write_quantized(tmp_path, gptq(), GPTQ)
    whole = outline(tmp_path)
    os.truncate(tmp_path / "model.safetensors", 10**5)
    assert (outline(tmp_path).assumed_weights, outline(tmp_path).model) == (True, whole.model)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (GPTQ | {"bits": 5}, "quantization config is not valid.*bits"),
        (GPTQ | {"group_size": "wide"}, "quantization config is not valid.*group_size"),
        (AWQ | {"version": "gemv"}, "packed as gemv"),
        ({"quant_method": "aqlm"}, "aqlm is not supported"),
    ],
)
def test_configs_that_no_start_would_accept(settings, cause, tmp_path):
    write_tiny_model(tmp_path)
    edit_json(tmp_path / "config.json", quantization_config=settings)
    with pytest.raises(StartupError, match=cause):
        outline(tmp_path / "config.json")


@pytest.mark.parametrize(("ranks", "sharers"), [(2, [1, 1]), (3, [2, 1, 2])])
def test_ranks_beyond_this_machines_cards_share_them(ranks, sharers, tmp_path, monkeypatch):
    cards = [Device("cuda", "a card", str(number), 24 * GIB, 20 * GIB) for number in range(2)]
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
    monkeypatch.setattr(planning, "choose_device", lambda options, number: number)
    monkeypatch.setattr(planning, "describe_device", cards.__getitem__)
    write_tiny_model(tmp_path)
    parallel = ParallelConfig(tensor_parallel_size=ranks)
    launch = PlanLaunch(LogConfig(), ModelConfig(model=str(tmp_path)), EngineConfig(), parallel, [], False)
    for rank, count in zip(planning.forecast(launch).model.ranks, sharers, strict=True):
        assert ("graphs" in rank.memory.buffers) == (ranks == 2)
        assert rank.device.free_bytes + count * rank.memory.context == 20 * GIB + CUDA_CONTEXT


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("hub")
    model = write_tiny_model(root / "me/plain", hidden_size=256, intermediate_size=512)
    divisors = {"rope_freqs.weight": torch.linspace(1, 8, 32).numpy()}
    write_gguf(root / "me/gguf/m-Q4_K.gguf", model, lambda key: Type.Q4_K, tensors=divisors)
    write_gguf(root / "me/gguf/Q8_0/m-Q8_0.gguf", model, lambda key: Type.Q8_0, split_max_tensors=12)
    return root


@pytest.fixture
def hub(root, tmp_path, monkeypatch):
    with mock_hub(root) as server:
        use_hub(server, tmp_path / "cache", monkeypatch)
        yield server


def test_of_a_gguf_file_the_header_is_enough(root, tmp_path):
    path = shutil.copy(root / "me/gguf/m-Q4_K.gguf", tmp_path / "m.gguf.part")
    loaded, end = describe(open_loader(path)), min(entry.start for entry in read_header(path)[1])
    os.truncate(path, end)
    planned = outline(path)
    assert not planned.assumed_weights and planned.model.ranks[0].memory.weights == loaded.ranks[0].memory.weights
    os.truncate(path, end - 100)
    with pytest.raises(StartupError, match="cut short"):
        outline(path)


@pytest.mark.parametrize("tag", ["Q4_K", "Q8_0"])
@pytest.mark.parametrize("ranges", [True, False])
def test_a_gguf_header_on_the_hub_is_read_by_ranges(root, hub, tag, ranges, tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "FIRST_BYTES", 1024)
    hub.ranges = ranges
    assert outline(f"me/gguf:{tag}") == outline(f"{root}/me/gguf:{tag}")
    assert not list((tmp_path / "cache").rglob("*.gguf*"))
    assert not ranges or hub.sent_bytes < 40000 < (root / "me/gguf/m-Q4_K.gguf").stat().st_size / 10


@pytest.mark.parametrize("name", ["me/plain", "me/gguf:Q4_K"])
def test_files_in_the_cache_are_used_also_offline(hub, name, monkeypatch):
    before = outline(name)
    assert before.assumed_weights == (name == "me/plain") and "model.safetensors" not in downloads(hub)
    open_loader(name)
    hub.requests.clear()
    after = outline(name)
    assert (after.model, after.assumed_weights, downloads(hub)) == (before.model, False, [])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert outline(name) == after
