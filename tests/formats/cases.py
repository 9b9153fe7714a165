"""What each tool is asked to write. The writers say what the settings are."""

from dataclasses import dataclass

from tests.formats.tools import Tool


@dataclass(frozen=True)
class Case:
    settings: dict
    source: str = "llama"  # See sources.py. The real model, "smol", has 576 inputs: four and a half groups of 128.


def integers(bits, **settings):
    return {"num_bits": bits, "type": "int", **settings}


def scheme(targets, weights, activations=None):
    return {"targets": targets, "weights": weights, "input_activations": activations}


def linear(weights, activations=None, **settings):
    return {"config_groups": {"all": scheme(["Linear"], weights, activations)}, **settings}


def preset(name, **settings):
    return {"targets": "Linear", "scheme": name, **settings}


def four_bit(kind, **settings):
    return {"load_in_4bit": True, "bnb_4bit_quant_type": kind, **settings}


PER_CHANNEL = {"group_size": -1, "act_group_aware": False}
GPTQ_OVERRIDES = {
    r"-:.*\.0\.self_attn\.k_proj": {},
    r"+:.*\.v_proj": {"bits": 8, "group_size": 32},
    r"+:.*\.1\.mlp\.up_proj": {"bits": 2, "group_size": 64},
}
GPTQMODEL = {
    "4-bit": Case({"bits": 4, "group_size": 128}),
    "4-bit asymmetric act-order": Case({"bits": 4, "group_size": 32, "sym": False, "desc_act": True}, "qwen2"),
    "4-bit v2 per-channel": Case({"bits": 4, **PER_CHANNEL, "sym": False, "format": "gptq_v2"}),
    "2-bit asymmetric": Case({"bits": 2, "group_size": 16, "sym": False}),
    "2-bit v2": Case({"bits": 2, "group_size": 64, "format": "gptq_v2"}),
    "3-bit asymmetric act-order": Case({"bits": 3, "group_size": 64, "sym": False, "desc_act": True}),
    "3-bit v2": Case({"bits": 3, "group_size": 128, "sym": False, "format": "gptq_v2"}),
    "8-bit per-channel": Case({"bits": 8, **PER_CHANNEL}),
    "8-bit asymmetric act-order": Case({"bits": 8, "group_size": 128, "sym": False, "desc_act": True}),
    "overrides and head": Case({"bits": 4, "group_size": 128, "dynamic": GPTQ_OVERRIDES, "lm_head": True}),
    "experts in act-order": Case({"bits": 4, "group_size": 64, "sym": False, "desc_act": True}, "mixtral"),
    "awq": Case({"method": "awq", "group_size": 128, "sym": False}),
    "qqq": Case({"method": "qqq", "group_size": 128}),
    "qqq per-channel": Case({"method": "qqq", "group_size": -1}),
    "fp8": Case({"method": "fp8"}),
    "fp8 block": Case({"method": "fp8", "weight_scale_method": "block", "weight_block_size": [128, 128]}),
    "real": Case({"method": "nearest", "bits": 4, "group_size": 64, "sym": False}, "smol"),
}
AUTOGPTQ = {
    "4-bit asymmetric": Case({"bits": 4, "group_size": 128, "sym": False, "desc_act": False}),
    "3-bit": Case({"bits": 3, "group_size": 64, "desc_act": False}),
    "marlin": Case({"group_size": 128, "desc_act": False, "is_marlin_format": True}),
    "marlin per-channel": Case({"group_size": -1, "desc_act": False, "is_marlin_format": True}),
    "real": Case({"bits": 4, "group_size": 64, "desc_act": False}, "smol"),
}
AUTOAWQ = {
    "gemm": Case({"q_group_size": 128}),
    "gemm with biases and exceptions": Case({"q_group_size": 32, "modules_to_not_convert": ["k_proj"]}, "qwen2"),
    "experts": Case({"q_group_size": 128, "modules_to_not_convert": ["gate"]}, "mixtral"),
    "real": Case({"q_group_size": 64}, "smol"),
}

FP8_CHANNELS = {"num_bits": 8, "type": "float", "strategy": "channel"}
MIXED = {
    "4-bit": scheme([r"re:.*\.(q|o|gate)_proj"], integers(4, strategy="group", group_size=64)),
    "8-bit": scheme(
        [r"re:.*\.(k|up)_proj"], integers(8, strategy="channel"), integers(8, strategy="token", dynamic=True)
    ),
    "fp8": scheme([r"re:.*\.(v|down)_proj"], FP8_CHANNELS),
}
REAL_MIX = {
    "short blocks": scheme(
        [r"re:.*self_attn\..*_proj"], FP8_CHANNELS | {"strategy": "block", "block_structure": [128, 128]}
    ),
    "4-bit": scheme([r"re:.*mlp\..*_proj"], integers(4, strategy="group", group_size=64, symmetric=False)),
}
STATIC_INT8 = linear(integers(8, strategy="tensor"), integers(8, strategy="tensor", symmetric=False))
LLMCOMPRESSOR = {
    "W4A16": Case(preset("W4A16")),
    "W4A16 asymmetric": Case(preset("W4A16_ASYM"), "qwen2"),
    "W4A16 per-channel with head": Case(linear(integers(4, strategy="channel"), ignore=[])),
    "W8A16": Case(preset("W8A16")),
    "W8A16 asymmetric": Case(linear(integers(8, strategy="group", group_size=32, symmetric=False))),
    "W8A8": Case(preset("W8A8"), "qwen2"),
    "W8A8 static": Case(STATIC_INT8),
    "FP8 per-tensor static": Case(preset("FP8", kv_cache_scheme={"num_bits": 8, "type": "float"})),
    "FP8 per-channel": Case(preset("FP8_DYNAMIC"), "qwen2"),
    "FP8 block": Case(preset("FP8_BLOCK")),
    "mixed": Case({"config_groups": MIXED, "ignore": ["lm_head", "model.layers.0.self_attn.k_proj", r"re:.*1\.mlp"]}),
    "real": Case({"config_groups": REAL_MIX}, "smol"),
}
OLD_LLMCOMPRESSOR = {  # The new one no longer writes `weight_g_idx`.
    "W4A16 act-order": Case(linear(integers(4, strategy="group", group_size=128, actorder="group"), gptq=True)),
    "W8A8 static": Case(STATIC_INT8),
    "FP8 per-tensor static": Case(preset("FP8")),
}
BITSANDBYTES = {
    "nf4": Case(four_bit("nf4")),
    "fp4": Case(four_bit("fp4", llm_int8_skip_modules=["lm_head", "v_proj"]), "qwen2"),
    "nf4 double": Case(four_bit("nf4", bnb_4bit_use_double_quant=True)),
    "fp4 double as bfloat16": Case(four_bit("fp4", bnb_4bit_use_double_quant=True, bnb_4bit_quant_storage="bfloat16")),
    "int8": Case({"load_in_8bit": True}),
    "real": Case(four_bit("nf4", bnb_4bit_use_double_quant=True), "smol"),
}
FP8 = {
    "block": Case({}),
    "small blocks": Case({"weight_block_size": [32, 64]}, "qwen2"),
    "per-tensor": Case({"weight_block_size": None}),
    "real": Case({"weight_block_size": [64, 64]}, "smol"),
}
PICKLED = {"shards": Case({"max_shard_size": "3MB"}, "qwen2"), "real": Case({}, "smol")}

SUITES = {
    "gptqmodel": (Tool("gptqmodel", "with_gptqmodel"), GPTQMODEL),
    "autogptq": (Tool("transformers4", "with_autogptq"), AUTOGPTQ),
    "autoawq": (Tool("transformers4", "with_autoawq"), AUTOAWQ),
    "llmcompressor": (Tool("llmcompressor", "with_llmcompressor"), LLMCOMPRESSOR),
    "llmcompressor-0.6": (Tool("transformers4", "with_llmcompressor"), OLD_LLMCOMPRESSOR),
    "bitsandbytes": (Tool("transformers5", "with_bitsandbytes"), BITSANDBYTES),
    "fp8": (Tool("transformers5", "with_transformers_fp8"), FP8),
    "bin": (Tool("transformers4", "with_transformers_bin"), PICKLED),
}
