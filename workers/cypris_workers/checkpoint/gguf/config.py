"""Restates a GGUF file's metadata as the config.json that it came from."""

from collections.abc import Mapping
from typing import Annotated, Any

import torch
from msgspec import Meta

from cypris_proto.errors import StartupError
from cypris_workers.checkpoint.gguf.header import Metadata, Size
from cypris_workers.checkpoint.stored import Stored, type_name
from cypris_workers.models.config import LARGEST_HEAD

ARCHITECTURES = ("llama", "qwen2", "qwen3")  # Mistral is llama.
EMBEDDING, HEAD, ROPE_DIVISORS = "token_embd.weight", "output.weight", "rope_freqs.weight"
YARN_KEYS = {"attention_factor": "yarn_attn_factor", "beta_fast": "yarn_beta_fast", "beta_slow": "yarn_beta_slow"}

Factor = Annotated[float, Meta(gt=0, le=1e30)]
Length = Annotated[int, Meta(ge=1, le=2**31 - 1)]


def read_architecture(metadata: Metadata) -> str:
    if (kind := metadata.get("general.type", str, "model")) != "model":
        raise StartupError(f"{metadata.path} is not a model: its general.type is {kind!r}")
    name: str = metadata.get("general.architecture", str)
    if name not in ARCHITECTURES:
        served = ", ".join(ARCHITECTURES)
        raise StartupError(f"{metadata.path} has the architecture {name!r}; from GGUF this release serves {served}")
    if experts := metadata.get(f"{name}.expert_count", int, 0):
        raise StartupError(f"{metadata.path} is a mixture of {experts} experts, which this release does not serve")
    if not metadata.get(f"{name}.attention.causal", bool, True):
        raise StartupError(f"{metadata.path} has bidirectional attention, so it does not generate text")
    return name


def read_config(metadata: Metadata, name: str, tensors: Mapping[str, Stored]) -> dict[str, Any]:
    """`name` is the architecture."""
    if EMBEDDING not in tensors:
        raise StartupError(f"{metadata.path} lacks {EMBEDDING}")
    if (layers := metadata.get(f"{name}.block_count", Size)) > len(tensors):
        raise StartupError(f"{metadata.path} claims {layers} layers, but has only {len(tensors)} tensors")
    hidden = metadata.get(f"{name}.embedding_length", Size)
    # Qwen2's are the only layers with a bias on Q, K and V alone, and some such models are labelled llama.
    qkv_bias, output_bias = (f"blk.0.attn_{part}.bias" in tensors for part in ("q", "output"))
    return {
        "model_type": "qwen2" if name == "llama" and qkv_bias and not output_bias else name,
        "vocab_size": tensors[EMBEDDING].shape[0],
        "hidden_size": hidden,
        "intermediate_size": metadata.get(f"{name}.feed_forward_length", Size),
        "num_hidden_layers": layers,
        **_heads(metadata, name, hidden),
        "max_position_embeddings": metadata.get(f"{name}.context_length", Length),
        "rms_norm_eps": metadata.get(f"{name}.attention.layer_norm_rms_epsilon", Factor),
        "rope_theta": metadata.get(f"{name}.rope.freq_base", Factor, None),
        "rope_scaling": _rope_scaling(metadata, name, tensors.get(ROPE_DIVISORS)),
        "attention_bias": qkv_bias,
        "mlp_bias": "blk.0.ffn_up.bias" in tensors,
        "tie_word_embeddings": HEAD not in tensors,
        "dtype": type_name(_dtype(tensors)),
    }


def _heads(metadata: Metadata, name: str, hidden: int) -> dict[str, int]:
    heads = metadata.get(f"{name}.attention.head_count", Size)
    kv_heads = metadata.get(f"{name}.attention.head_count_kv", Size, heads)
    size = metadata.get(f"{name}.attention.key_length", Size, hidden // heads)
    if heads % kv_heads or size % 2 or not 4 <= size <= LARGEST_HEAD:
        raise StartupError(f"{metadata.path} has {heads} heads of {size} over {kv_heads} KV heads: that is not served")
    for key in (f"{name}.attention.value_length", f"{name}.rope.dimension_count"):
        if (other := metadata.get(key, Size, size)) != size:
            raise StartupError(f"{key} in {metadata.path} is {other}; only the head size, {size}, is supported")
    return {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": size}


def _rope_scaling(metadata: Metadata, name: str, divisors: Stored | None) -> dict[str, Any] | None:
    prefix = f"{name}.rope.scaling"
    kind = metadata.get(f"{prefix}.type", str, "linear")
    key = f"{prefix}.factor" if f"{prefix}.factor" in metadata.values else f"{name}.rope.scale_linear"
    if kind not in ("none", "linear", "yarn") or metadata.get(f"{prefix}.attn_factor", float, 1) != 1:
        raise StartupError(f"{metadata.path} has {kind} RoPE scaling of a kind that is not supported")
    if kind == "none" or metadata.get(key, float, 0) in (0, 1):
        return _divided(divisors) if divisors else None
    if divisors:
        raise StartupError(f"{metadata.path} has {kind} RoPE scaling on top of {ROPE_DIVISORS}: that is not supported")
    return {
        "rope_type": kind,
        "factor": metadata.get(key, Factor),
        "original_max_position_embeddings": metadata.get(f"{prefix}.original_context_length", Length, None),
        **{field: metadata.get(f"{prefix}.{own}", Factor, None) for field, own in YARN_KEYS.items()},
    }


def _divided(divisors: Stored) -> dict[str, Any]:
    if len(divisors.shape) != 1 or divisors.shape[0] > LARGEST_HEAD or not (divisors.read() > 0).all():
        raise StartupError(f"{divisors} is not a positive number for each of RoPE's frequencies")
    return {"rope_type": "divided", "divisors": divisors.read().tolist()}


def _dtype(tensors: Mapping[str, Stored]) -> torch.dtype:
    """That of the blocks' scales, unless every matrix is of a wider range."""
    dtypes = {tensor.dtype for tensor in tensors.values() if len(tensor.shape) == 2} - {torch.float32}
    return torch.float32 if not dtypes else torch.bfloat16 if dtypes == {torch.bfloat16} else torch.float16
