"""Qwen2-MoE and Qwen3-MoE: the dense Qwens, with a mixture of experts in some or all layers."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any, ClassVar

from cypris_kernels.experts import Routing
from cypris_proto.config import ModelConfig
from cypris_workers.checkpoint.bounds import Size
from cypris_workers.checkpoint.expert_sources import of_experts
from cypris_workers.checkpoint.sources import Source
from cypris_workers.layers.attention import Attention
from cypris_workers.layers.experts import Mixture
from cypris_workers.models.causal_lm import Layer, PreNormLayer
from cypris_workers.models.config import DecoderConfig
from cypris_workers.models.llama import Qwen3
from cypris_workers.models.native import Names


class Qwen3Moe(Qwen3, kw_only=True):
    ARCHITECTURES: ClassVar[Names] = ("Qwen3MoeForCausalLM",)
    MODEL_TYPES: ClassVar[Names] = ("qwen3_moe",)

    num_key_value_heads: Size | None = 4
    head_dim: Size | None = None
    num_experts: Size = 128
    num_experts_per_tok: Size = 8
    moe_intermediate_size: Size = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1  # The last of each so many layers has experts,
    mlp_only_layers: list[int] | None = None  # unless it is among these.

    @classmethod
    def keys_in(cls, raw: dict[str, Any]) -> dict[str, Any]:
        """transformers 5 writes Mixtral's key."""
        return {"num_experts": raw["num_local_experts"]} | raw if "num_local_experts" in raw else raw

    def decoder(self, options: ModelConfig) -> DecoderConfig:
        config = super().decoder(options)
        return config.without_dense_mlps() if all(map(self.has_experts, range(self.num_hidden_layers))) else config

    def windows(self) -> list[int | None]:
        return [self.sliding_window if self.use_sliding_window else None] * self.num_hidden_layers

    def has_experts(self, index: int) -> bool:
        return (index + 1) % self.decoder_sparse_step == 0 and index not in (self.mlp_only_layers or ())

    def layer(self, config: DecoderConfig, index: int) -> Layer:
        mlp = self.mixture() if self.has_experts(index) else self.mlp()
        return PreNormLayer(self.attention(config, index), mlp, self.norm)

    def mixture(self, shared_width: int = 0) -> Mixture:
        routing = Routing(self.num_experts_per_tok, renormalized=self.norm_topk_prob)
        sizes = self.hidden_size, self.moe_intermediate_size, self.num_experts
        return Mixture(*sizes, routing, self.activation, shared_width=shared_width, shared_gate=True)

    def source(self, name: str, shape: tuple[int, ...], stored: Collection[str]) -> Source:
        return of_experts(name, shape, stored)


class Qwen2Moe(Qwen3Moe, kw_only=True):
    """It has a shared expert and Qwen2's attention."""

    ARCHITECTURES: ClassVar[Names] = ("Qwen2MoeForCausalLM",)
    MODEL_TYPES: ClassVar[Names] = ("qwen2_moe",)

    num_key_value_heads: Size | None = 16
    qkv_bias: bool = True
    num_experts: Size = 60
    num_experts_per_tok: Size = 4
    moe_intermediate_size: Size = 1408
    shared_expert_intermediate_size: Size = 5632

    def decoder(self, options: ModelConfig) -> DecoderConfig:
        return replace(super().decoder(options), head_norm=False)

    def windows(self) -> list[int | None]:
        window = self.sliding_window if self.use_sliding_window else None
        if self.layer_types:
            return self.windows_by_type(self.layer_types, window)
        layers = range(self.num_hidden_layers)
        return [window if layer % 2 == 0 and layer < self.max_window_layers else None for layer in layers]

    def attention(self, config: DecoderConfig, index: int) -> Attention:
        return Attention(config, index, qkv_bias=self.qkv_bias)

    def mixture(self, shared_width: int = 0) -> Mixture:
        return super().mixture(self.shared_expert_intermediate_size)
