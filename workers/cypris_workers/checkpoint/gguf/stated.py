"""What a GGUF file states about its model, and the parts of a config.json that architectures share."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import torch
from msgspec import Meta

from cypris_proto.errors import StartupError
from cypris_workers.checkpoint.bounds import Size
from cypris_workers.checkpoint.gguf.header import Metadata
from cypris_workers.checkpoint.stored import Stored, type_name
from cypris_workers.models.config import LARGEST_HEAD

EMBEDDING, HEAD = "token_embd.weight", "output.weight"
DIVISORS, SHORT_DIVISORS, LONG_DIVISORS = "rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"
YARN_KEYS = {"attention_factor": "yarn_attn_factor", "beta_fast": "yarn_beta_fast", "beta_slow": "yarn_beta_slow"}

Config = dict[str, Any]
FiniteFactor = Annotated[float, Meta(gt=0, le=1e30)]


@dataclass(frozen=True)
class Stated:
    metadata: Metadata
    architecture: str
    tensors: Mapping[str, Stored]

    def get(self, key: str, kind: Any = Size, default: Any = ...) -> Any:
        """Of the keys under the architecture's name."""
        return self.metadata.get(f"{self.architecture}.{key}", kind, default)

    def has(self, tensor: str, layer: int = 0) -> bool:
        return f"blk.{layer}.{tensor}" in self.tensors

    @property
    def has_qkv_bias(self) -> bool:
        return self.has("attn_q.bias") or self.has("attn_qkv.bias")

    def refusal(self, cause: str) -> StartupError:
        return StartupError(f"{self.metadata.path} {cause}")

    @property
    def layers(self) -> int:
        layers: int = self.get("block_count")
        if layers > len(self.tensors):
            raise self.refusal(f"claims {layers} layers, but has only {len(self.tensors)} tensors")
        return layers

    def sizes(self) -> Config:
        if EMBEDDING not in self.tensors:
            raise self.refusal(f"lacks {EMBEDDING}")
        return {
            "vocab_size": self.tensors[EMBEDDING].shape[0],
            "hidden_size": self.get("embedding_length"),
            "intermediate_size": self.get("feed_forward_length"),
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.get("attention.head_count"),
            "max_position_embeddings": self.get("context_length", Size),
            "tie_word_embeddings": HEAD not in self.tensors,
            "dtype": type_name(self._dtype()),
        }

    def heads(self, kv_heads: int | None = None, *, partly_turned: bool = False) -> Config:
        heads = self.get("attention.head_count")
        kv_heads = kv_heads or self.get("attention.head_count_kv", Size, heads)
        size = self.get("attention.key_length", Size, self.get("embedding_length") // heads)
        if heads % kv_heads or size % 2 or not 4 <= size <= LARGEST_HEAD:
            raise self.refusal(f"has {heads} heads of {size} over {kv_heads} KV heads: that is not served")
        for key in ("attention.value_length", *["rope.dimension_count"] * (not partly_turned)):
            if (other := self.get(key, Size, size)) != size:
                where = f"{self.architecture}.{key} in {self.metadata.path}"
                raise StartupError(f"{where} is {other}; only the head size, {size}, is supported")
        turned = self.get("rope.dimension_count", Size, size)
        share = 1 if turned == size else (turned + 0.5) / size  # Its product with the size is rounded down.
        return {"num_key_value_heads": kv_heads, "head_dim": size, "partial_rotary_factor": share}

    def rms_norm(self) -> Config:
        return {"rms_norm_eps": self.get("attention.layer_norm_rms_epsilon", FiniteFactor)}

    def layer_norm(self, key: str) -> Config:
        return {key: self.get("attention.layer_norm_epsilon", FiniteFactor)}

    def biases(self) -> Config:
        return {"attention_bias": self.has_qkv_bias, "mlp_bias": self.has("ffn_up.bias")}

    def experts(self, count_key: str) -> Config:
        return {count_key: self.get("expert_count"), "num_experts_per_tok": self.get("expert_used_count")}

    def rope(self, **yarn: object) -> Config:
        """`yarn` has what that scaling needs besides the usual keys."""
        return {"rope_theta": self.get("rope.freq_base", FiniteFactor, 1e4), "rope_scaling": self._rope_scaling(yarn)}

    def _rope_scaling(self, yarn: Config) -> Config:
        kind, amplitude = (
            self.get("rope.scaling.type", str, "linear"),
            self.get("rope.scaling.attn_factor", FiniteFactor, 1),
        )
        if self.architecture == "phi3" and LONG_DIVISORS in self.tensors:
            short, long = self._divisors(SHORT_DIVISORS), self._divisors(LONG_DIVISORS)
            return {"short_factor": short, "long_factor": long, "attention_factor": amplitude}
        if kind not in ("none", "linear", "yarn") or amplitude != 1:
            raise self.refusal(f"has {kind} RoPE scaling of a kind that is not supported")
        key = "rope.scale_linear" if self.get("rope.scaling.factor", float, None) is None else "rope.scaling.factor"
        is_divided = DIVISORS in self.tensors
        if kind == "none" or self.get(key, float, 0) in (0, 1):
            return {"type": "divided", "divisors": self._divisors(DIVISORS)} if is_divided else {"type": "default"}
        if is_divided:
            raise self.refusal(f"has {kind} RoPE scaling on top of {DIVISORS}: that is not supported")
        return {
            "type": kind,
            "factor": self.get(key, FiniteFactor),
            "original_max_position_embeddings": self.get("rope.scaling.original_context_length", Size, None),
            **{field: self.get(f"rope.scaling.{own}", FiniteFactor, None) for field, own in YARN_KEYS.items()},
            **yarn,
        }

    def _divisors(self, key: str) -> list[float]:
        if not (divisors := self.tensors.get(key)):
            raise self.refusal(f"lacks {key}")
        if len(divisors.shape) != 1 or divisors.shape[0] > LARGEST_HEAD or not (divisors.read() > 0).all():
            raise StartupError(f"{divisors} is not a positive number for each of RoPE's frequencies")
        return divisors.read().tolist()

    def _dtype(self) -> torch.dtype:
        """That of the blocks' scales, unless every matrix is of a wider range."""
        dtypes = {tensor.dtype for tensor in self.tensors.values() if len(tensor.shape) > 1} - {torch.float32}
        return torch.float32 if not dtypes else torch.bfloat16 if dtypes == {torch.bfloat16} else torch.float16
