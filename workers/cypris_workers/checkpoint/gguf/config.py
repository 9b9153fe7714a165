"""Restates a GGUF file's metadata as the config.json that it came from.

Files leave out what llama.cpp knows by their architecture, so that is here too.
"""

from collections.abc import Callable
from typing import Literal

from cypris_proto.errors import StartupError
from cypris_workers.checkpoint.bounds import Count, Size
from cypris_workers.checkpoint.gguf.header import Metadata
from cypris_workers.checkpoint.gguf.stated import Config, FiniteFactor, Stated

ROUTER = "ffn_gate_inp.weight"
SOFTMAX, SIGMOID = 1, 2
NEED_RANGE = ("nemotron", "jamba")  # Published in bfloat16, with a squared activation or a running sum.


def read_architecture(metadata: Metadata) -> str:
    if (kind := metadata.get("general.type", str, "model")) != "model":
        raise StartupError(f"{metadata.path} is not a model: its general.type is {kind!r}")
    name: str = metadata.get("general.architecture", str)
    if name not in ARCHITECTURES:
        served = f"from GGUF this release serves {', '.join(ARCHITECTURES)}: try the model's safetensors"
        raise StartupError(f"{metadata.path} has the architecture {name!r}; {served}")
    if not metadata.get(f"{name}.attention.causal", bool, True):
        raise StartupError(f"{metadata.path} has bidirectional attention, so it does not generate text")
    return name


def read_config(file: Stated) -> Config:
    config = file.sizes() | ARCHITECTURES[file.architecture](file)
    is_too_narrow = config["dtype"] == "float16" and file.architecture in NEED_RANGE
    return config | {"dtype": "bfloat16"} if is_too_narrow else config


def _like_llama(file: Stated, model_type: str, **yarn: object) -> Config:
    return {"model_type": model_type, **file.heads(), **file.rms_norm(), **file.biases(), **file.rope(**yarn)}


def _llama(file: Stated) -> Config:
    """Also Mistral and Mixtral."""
    if file.get("expert_count", Count, 0):
        return _like_llama(file, "mixtral") | file.experts("num_local_experts")
    # Qwen2's are the only layers with a bias on Q, K and V alone, and some such models are labelled llama.
    return _like_llama(file, "qwen2" if file.has_qkv_bias and not file.has("attn_output.bias") else "llama")


def _command_r(file: Stated) -> Config:
    return {
        "model_type": "cohere",
        **file.heads() | file.layer_norm("layer_norm_eps") | file.biases() | file.rope(),
        "logit_scale": file.get("logit_scale", float, 0) or 1.0,
        "use_qk_norm": file.has("attn_q_norm.weight"),
    }


def _gemma2(file: Stated) -> Config:
    return _gemma(file, "gemma2", window=4096, period=2, layers_at_27b=46) | {
        "attn_logit_softcapping": file.get("attn_logit_softcapping", float, 50.0) or None,
        "final_logit_softcapping": file.get("final_logit_softcapping", float, 30.0) or None,
    }


def _gemma3(file: Stated) -> Config:
    return _gemma(file, "gemma3_text", window=0, period=6, layers_at_27b=62) | {
        "final_logit_softcapping": file.get("final_logit_softcapping", float, 0) or None,
        "rope_local_base_freq": file.get("rope.freq_base_swa", FiniteFactor, 1e4),
    }


def _gemma(file: Stated, model_type: str, window: int, period: int, layers_at_27b: int) -> Config:
    """Files lack the queries' scale. Only the models of 27B do not take it from their head size."""
    config, even_share = _like_llama(file, model_type), file.get("embedding_length") / file.get("attention.head_count")
    scalar = even_share if file.layers == layers_at_27b else config["head_dim"]
    return config | _windows(file, window, period) | {"query_pre_attn_scalar": scalar}


def _windows(file: Stated, window: int, period: int) -> Config:
    """Unless the file has its own, the last layer of each `period` sees everything and the others the `window`."""
    slides = file.get("attention.sliding_window_pattern", Size | list[bool], period)
    if isinstance(slides, int):
        slides = [(layer + 1) % slides != 0 for layer in range(file.layers)]
    if len(slides) != file.layers:
        raise file.refusal(f"has a sliding_window_pattern of {len(slides)} layers, and {file.layers} layers")
    return {
        "sliding_window": file.get("attention.sliding_window", Count, window) or None,
        "layer_types": ["sliding_attention" if each else "full_attention" for each in slides],
    }


def _phi3(file: Stated) -> Config:
    return {
        "model_type": "phi3",
        **file.heads(partly_turned=True) | file.rms_norm() | file.rope(),
        "original_max_position_embeddings": file.get("rope.scaling.original_context_length", Size, 4096),
        "sliding_window": file.get("attention.sliding_window", Count, 0) or None,
    }


def _nemotron(file: Stated) -> Config:
    heads = file.heads(partly_turned=True)
    if heads["head_dim"] * file.get("attention.head_count") != file.get("embedding_length"):
        cause = "has heads that do not add up to its embedding_length, for which the converter misstates RoPE"
        raise file.refusal(f"{cause}: try the model's safetensors")
    return {"model_type": "nemotron", **heads, **file.layer_norm("norm_eps"), **file.biases(), **file.rope()}


def _gpt2(file: Stated) -> Config:
    return {"model_type": "gpt2", "n_inner": file.get("feed_forward_length"), **file.layer_norm("layer_norm_epsilon")}


def _qwen2_moe(file: Stated) -> Config:
    shared = file.get("expert_shared_feed_forward_length", Size, file.get("feed_forward_length"))
    own = {"norm_topk_prob": False, "qkv_bias": file.has_qkv_bias, "shared_expert_intermediate_size": shared}
    return _qwen_moe(file, "qwen2_moe") | own


def _qwen_moe(file: Stated, model_type: str) -> Config:
    """Early files do not state the experts' width."""
    width = file.get("feed_forward_length") // file.get("expert_used_count")
    return {
        **_like_llama(file, model_type) | file.experts("num_experts"),
        "moe_intermediate_size": file.get("expert_feed_forward_length", Size, width),
    }


def _gpt_oss(file: Stated) -> Config:
    """It was trained with YaRN's ramp unrounded, which files do not say and llama.cpp does not follow."""
    config = _like_llama(file, "gpt_oss", truncate=False) | file.experts("num_local_experts") | _windows(file, 128, 2)
    return config | {"intermediate_size": file.get("expert_feed_forward_length")}


def _deepseek(file: Stated) -> Config:
    """In newer files the plain lengths are those of the cache, and the heads' have keys of their own."""
    if file.get("attention.temperature_scale", float, 0):
        raise file.refusal("scales its queries by their position (attention.temperature_scale): that is not supported")
    key, value = (
        file.get(f"attention.{part}_length_mla", Count, 0) or file.get(f"attention.{part}_length")
        for part in ("key", "value")
    )
    turned, mscale = file.get("rope.dimension_count"), 10 * file.get("rope.scaling.yarn_log_multiplier", float, 0)
    return {
        **file.rms_norm() | file.rope(mscale=mscale, mscale_all_dim=mscale) | _deepseek_experts(file),
        "q_lora_rank": file.get("attention.q_lora_rank", Count, 0),
        "kv_lora_rank": file.get("attention.kv_lora_rank"),
        "qk_rope_head_dim": turned,
        "qk_nope_head_dim": key - turned,
        "v_head_dim": value,
        "attention_bias": file.has("attn_output.bias"),
    }


def _deepseek_experts(file: Stated) -> Config:
    """Only V3's routers have corrections. Files from before the groups were recorded choose among all experts."""
    is_v3 = file.has("exp_probs_b.bias", file.layers - 1)
    gating = file.get("expert_gating_func", Literal[0, 1, 2], 0) or (SIGMOID if is_v3 else SOFTMAX)
    return {
        "model_type": "deepseek_v3" if is_v3 else "deepseek_v2",
        **file.experts("n_routed_experts"),
        "moe_intermediate_size": file.get("expert_feed_forward_length"),
        "n_shared_experts": file.get("expert_shared_count", Count, 0),
        "first_k_dense_replace": file.get("leading_dense_block_count", Count, 0),
        "scoring_func": "sigmoid" if gating == SIGMOID else "softmax",
        "topk_method": "noaux_tc" if is_v3 else "group_limited_greedy",
        "n_group": file.get("expert_group_count", Count, 0) or None,
        "topk_group": file.get("expert_group_used_count", Count, 0) or None,
        "norm_topk_prob": file.get("expert_weights_norm", bool, False),
        "routed_scaling_factor": file.get("expert_weights_scale", float, 0) or 1.0,
    }


def _jamba(file: Stated) -> Config:
    """A recurrent layer is one without KV heads."""
    kv_heads = file.get("attention.head_count_kv", list[Count])
    routed = [layer for layer in range(file.layers) if file.has(ROUTER, layer)]
    return {
        "model_type": "jamba",
        **_pattern(file, "attn", [layer for layer, heads in enumerate(kv_heads) if heads]),
        **(file.experts("num_experts") | _pattern(file, "expert", routed) if routed else {"num_experts": 1}),
        **file.heads(max(kv_heads)) | file.rms_norm(),
        "mamba_expand": file.get("ssm.inner_size") // file.get("embedding_length"),
        "mamba_d_state": file.get("ssm.state_size"),
        "mamba_d_conv": file.get("ssm.conv_kernel"),
        "mamba_dt_rank": file.get("ssm.time_step_rank"),
        "mamba_conv_bias": any(file.has("ssm_conv1d.bias", layer) for layer in range(file.layers)),
        "mamba_proj_bias": any(file.has("ssm_in.bias", layer) for layer in range(file.layers)),
    }


def _pattern(file: Stated, kind: str, layers: list[int]) -> Config:
    period = layers[1] - layers[0] if layers[1:] else file.layers
    if not layers or layers != list(range(layers[0] % period, file.layers, period)):
        raise file.refusal(f"does not have its {kind} layers at even intervals, as Jamba does")
    return {f"{kind}_layer_period": period, f"{kind}_layer_offset": layers[0]}


ARCHITECTURES: dict[str, Callable[[Stated], Config]] = {
    "llama": _llama,
    "qwen2": lambda file: _like_llama(file, "qwen2"),
    "qwen3": lambda file: _like_llama(file, "qwen3"),
    "command-r": _command_r,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "phi3": _phi3,
    "nemotron": _nemotron,
    "gpt2": _gpt2,
    "qwen2moe": _qwen2_moe,
    "qwen3moe": lambda file: _qwen_moe(file, "qwen3_moe") | {"norm_topk_prob": True},
    "gpt-oss": _gpt_oss,
    "deepseek2": _deepseek,
    "jamba": _jamba,
}
