"""gpt-oss: attention with sinks and a window in every other layer, and experts with biases and a clamped activation."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any, ClassVar

from cypris_kernels.experts import Clamp, Routing
from cypris_proto.config import ModelConfig
from cypris_workers.checkpoint.bounds import Epsilon, Factor, Size
from cypris_workers.checkpoint.expert_sources import of_alternating_experts
from cypris_workers.checkpoint.sources import Source
from cypris_workers.layers.attention import Attention
from cypris_workers.layers.experts import Mixture
from cypris_workers.models.config import DecoderConfig
from cypris_workers.models.native import Names, Native

YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


class GptOss(Native, kw_only=True):
    ARCHITECTURES: ClassVar[Names] = ("GptOssForCausalLM",)
    MODEL_TYPES: ClassVar[Names] = ("gpt_oss",)

    num_key_value_heads: Size | None = 8
    head_dim: Size | None = 64
    max_position_embeddings: Size = 131072
    rms_norm_eps: Epsilon = 1e-5
    rope_theta: float | None = 150000.0
    attention_bias: bool = True
    sliding_window: Size | None = 128
    layer_types: list[str] | None = None
    num_local_experts: Size = 128
    num_experts_per_tok: Size = 4
    swiglu_limit: Factor = 7.0
    swiglu_alpha: Factor = 1.702

    @classmethod
    def keys_in(cls, raw: dict[str, Any]) -> dict[str, Any]:
        return raw if raw.get("rope_scaling") or raw.get("rope_parameters") else raw | {"rope_scaling": YARN}

    def decoder(self, options: ModelConfig) -> DecoderConfig:
        return replace(super().decoder(options).without_dense_mlps(), overflows_float16=True)

    def windows(self) -> list[int | None]:
        if self.layer_types:
            return self.windows_by_type(self.layer_types, self.sliding_window)
        return [None if layer % 2 else self.sliding_window for layer in range(self.num_hidden_layers)]

    def attention(self, config: DecoderConfig, index: int) -> Attention:
        return Attention(config, index, qkv_bias=self.attention_bias, output_bias=self.attention_bias, sinks=True)

    def mlp(self) -> Mixture:
        routing = Routing(self.num_experts_per_tok, renormalized=True)
        clamp = Clamp(self.swiglu_limit, self.swiglu_alpha)
        return Mixture(self.hidden_size, self.intermediate_size, self.num_local_experts, routing, clamp, bias=True)

    def source(self, name: str, shape: tuple[int, ...], stored: Collection[str]) -> Source:
        return of_alternating_experts(name.replace(".mlp.gate.", ".mlp.router."), shape, stored)
