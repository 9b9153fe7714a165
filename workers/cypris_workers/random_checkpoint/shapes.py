"""The models that can be written: their configs, and the names and sizes of their tensors."""

from collections.abc import Iterator
from typing import Any

import torch

Config = dict[str, Any]
Sizes = dict[str, tuple[int, ...]]

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WEIGHT_STD = 0.02

LLAMA = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": 128256}
QWEN2 = {"architectures": ["Qwen2ForCausalLM"], "model_type": "qwen2", "vocab_size": 152064}
QWEN3 = {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "vocab_size": 151936}
QWEN3_MOE = {**QWEN3, "architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe"}


def decoder(family: Config, layers: int, hidden: int, mlp: int, heads: int, kv_heads: int) -> Config:
    return {
        **family,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": 128,
        "hidden_act": "silu",
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500000.0,
        "tie_word_embeddings": False,
        "bos_token_id": 0,
        "eos_token_id": 1,
    }


SHAPES: dict[str, Config] = {
    "llama-8b": decoder(LLAMA, 32, 4096, 14336, 32, 8),
    # What one of four tensor-parallel ranks holds of Qwen2.5-72B.
    "qwen2.5-72b-quarter": {**decoder(QWEN2, 80, 8192, 29696 // 4, 16, 2), "vocab_size": 152064 // 4},
    "qwen3-0.6b": {**decoder(QWEN3, 28, 1024, 3072, 16, 8), "tie_word_embeddings": True},
    "qwen3-14b": decoder(QWEN3, 40, 5120, 17408, 40, 8),
    # Qwen3-30B-A3B with 24 of its 48 layers, so that it is written and loaded in seconds.
    "qwen3-moe": {
        **decoder(QWEN3_MOE, 24, 2048, 6144, 32, 4),
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
    },
    "tiny": {**decoder(LLAMA, 2, 256, 512, 2, 1), "vocab_size": 32000},
}


def tensor_sizes(config: Config, *, stacked: bool = False) -> Iterator[Sizes]:
    """The tensors outside the layers, then those of each layer. Experts may be `stacked` along a first axis."""
    hidden, vocab, head = config["hidden_size"], config["vocab_size"], config["head_dim"]
    query, kv = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    ends: Sizes = {"model.embed_tokens.weight": (vocab, hidden), "model.norm.weight": (hidden,)}
    yield ends if config["tie_word_embeddings"] else ends | {"lm_head.weight": (vocab, hidden)}

    layer: Sizes = {f"{norm}_layernorm": (hidden,) for norm in ("input", "post_attention")}
    if config["model_type"].startswith("qwen3"):
        layer |= {f"self_attn.{norm}_norm": (head,) for norm in "qk"}
    for name, rows, columns in (("q", query, hidden), ("k", kv, hidden), ("v", kv, hidden), ("o", hidden, query)):
        layer[f"self_attn.{name}_proj"] = rows, columns
    mlps: Sizes = {"mlp": ()}
    width = config["intermediate_size"]
    if experts := config.get("num_experts"):
        layer["mlp.gate"] = experts, hidden
        mlps = {"mlp.experts": (experts,)} if stacked else {f"mlp.experts.{e}": () for e in range(experts)}
        width = config["moe_intermediate_size"]
    for mlp, count in mlps.items():
        for name, rows, columns in (("gate", width, hidden), ("up", width, hidden), ("down", hidden, width)):
            layer[f"{mlp}.{name}_proj"] = *count, rows, columns
    layer = {f"{name}.weight": size for name, size in layer.items()}
    if config["model_type"] == "qwen2":
        layer |= {f"self_attn.{name}_proj.bias": (rows,) for name, rows in (("q", query), ("k", kv), ("v", kv))}
    for index in range(config["num_hidden_layers"]):
        yield {f"model.layers.{index}.{name}": size for name, size in layer.items()}
