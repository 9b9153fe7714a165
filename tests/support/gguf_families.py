"""The keys and tensors that llama.cpp's converter makes of each family. tests/formats runs the converter itself."""

from copy import deepcopy

from tests.support.families import NATIVE

ARCHITECTURES = {
    **dict.fromkeys(("mistral", "mixtral"), "llama"),
    **dict.fromkeys(("deepseek_v2", "deepseek_v3"), "deepseek2"),
    "cohere": "command-r",
    "gemma3_text": "gemma3",
    "gpt_oss": "gpt-oss",
    "qwen2_moe": "qwen2moe",
    "qwen3_moe": "qwen3moe",
}
# The config's attribute for each key.
KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.q_lora_rank": "q_lora_rank",
    "attention.kv_lora_rank": "kv_lora_rank",
    "attention.value_length_mla": "v_head_dim",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "logit_scale": "logit_scale",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_used_count": "num_experts_per_tok",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "expert_shared_count": "n_shared_experts",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "expert_weights_norm": "norm_topk_prob",
    "expert_weights_scale": "routed_scaling_factor",
    "leading_dense_block_count": "first_k_dense_replace",
    "ssm.conv_kernel": "mamba_d_conv",
    "ssm.state_size": "mamba_d_state",
    "ssm.time_step_rank": "mamba_dt_rank",
}


def _case(name, **changes):
    return NATIVE[name][0], deepcopy(NATIVE[name][1]) | changes


# Without what a file cannot state.
CASES = {
    "command-r+": _case("command-r+"),
    "gemma 2": _case("gemma 2", query_pre_attn_scalar=32),
    "gemma 3": _case("gemma 3", query_pre_attn_scalar=16),
    "phi-3": _case("phi-3, heads of 96"),
    "phi-4-mini": _case("phi-4-mini"),
    "nemotron": _case("nemotron, heads of 80", head_dim=16),
    "gpt-2": _case("gpt-2", scale_attn_by_inverse_layer_idx=False),
    "mixtral": _case("mixtral"),
    "qwen2-moe": _case("qwen2-moe", use_sliding_window=False),
    "qwen3-moe": _case("qwen3-moe", mlp_only_layers=[], num_hidden_layers=2),
    "gpt-oss": _case("gpt-oss", swiglu_limit=7.0),
    "deepseek v2 lite": _case("deepseek v2 lite", n_group=1, topk_group=1),
    "deepseek v2": _case("deepseek v2"),
    "deepseek v3": _case(
        "deepseek v3", rope_parameters=NATIVE["deepseek v3"][1]["rope_parameters"] | {"mscale": 0.707}
    ),
    "jamba": _case("jamba", attn_layer_offset=1, num_hidden_layers=3),
    "jamba, dense": _case("jamba, dense"),
}


def changed(name, **changes):
    """A copy, since transformers writes into the RoPE settings that it is given."""
    model_type, settings = CASES[name]
    return model_type, deepcopy(settings) | changes


def head_size(config):
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def keys_of(config):
    """Without the architecture's name before them. None is for a key that the file lacks."""

    def first(*names):
        return next((value for name in names if (value := getattr(config, name, None)) is not None), None)

    keys = {key: first(name) for key, name in KEYS.items()} | _rope_keys(config)
    keys |= {
        "attention.key_length": head_size(config),
        "attention.layer_norm_epsilon": first("layer_norm_eps", "layer_norm_epsilon", "norm_eps"),
        "feed_forward_length": 4 * config.n_embd if config.model_type == "gpt2" else config.intermediate_size,
        "expert_count": first("num_local_experts", "num_experts", "n_routed_experts"),
        "expert_feed_forward_length": first("moe_intermediate_size", "intermediate_size"),
    }
    if "deepseek" in config.model_type:
        keys["attention.key_length_mla"] = config.qk_nope_head_dim + config.qk_rope_head_dim
    if config.model_type == "jamba":
        keys["ssm.inner_size"] = config.mamba_expand * config.hidden_size
        attends = (kind != "mamba" and "linear" not in kind for kind in config.layers_block_type)
        keys["attention.head_count_kv"] = [config.num_key_value_heads * each for each in attends]
    return keys


def _rope_keys(config):
    by_type = getattr(config, "rope_parameters", None)
    if not by_type:
        return {}
    rope = by_type.get("full_attention", by_type)
    keys = {
        "rope.freq_base": float(rope["rope_theta"]),
        "rope.freq_base_swa": by_type.get("sliding_attention", {}).get("rope_theta"),
        "rope.dimension_count": int(head_size(config) * rope.get("partial_rotary_factor", 1)),
    }
    if rope["rope_type"] in ("linear", "yarn"):
        keys |= {
            "rope.scaling.type": rope["rope_type"],
            "rope.scaling.factor": rope["factor"],
            "rope.scaling.original_context_length": rope.get("original_max_position_embeddings"),
            "rope.scaling.yarn_beta_fast": rope.get("beta_fast"),
            "rope.scaling.yarn_log_multiplier": 0.1 * rope.get("mscale_all_dim", 0),
        }
    return keys


def tensors_of(model):
    """By names that the library's table knows. Matrices are views of the model's."""
    config, kind = model.config, model.config.model_type
    for name, tensor in model.state_dict().items():
        name = name.replace("feed_forward.experts", "mlp.experts").replace("correction_bias", "correction.bias")
        if name == "lm_head.weight" and config.tie_word_embeddings:
            continue
        if ".experts." in name:
            yield from _experts(name, tensor, kind)
        elif "kv_b_proj" in name:
            lanes = [config.qk_nope_head_dim, config.v_head_dim]
            keys, values = tensor.unflatten(0, (config.num_attention_heads, -1)).split(lanes, dim=1)
            yield from ((name.replace("kv_b", "k_b"), keys.mT), (name.replace("kv_b", "v_b"), values))
        elif name.endswith("norm.weight") and kind in ("gemma2", "gemma3_text", "nemotron"):
            yield name, tensor + 1
        elif name.endswith("A_log"):
            yield name, -tensor.exp()
        elif ".c_" in name and kind == "gpt2":
            yield name, tensor.t()
        else:
            yield name.replace("sinks", "sinks.weight"), tensor.squeeze()


def _experts(name, tensor, kind):
    stem, suffix = (name.removesuffix("_bias"), "bias") if name.endswith("_bias") else (name, "weight")
    tensor = tensor.mT if (kind, suffix) == ("gpt_oss", "weight") else tensor
    if stem.endswith("down_proj"):
        return [(f"{stem}.{suffix}", tensor)]
    halves = (tensor[:, ::2], tensor[:, 1::2]) if kind == "gpt_oss" else tensor.chunk(2, dim=1)
    return zip((f"{stem.replace('gate_up', part)}.{suffix}" for part in ("gate", "up")), halves, strict=True)
