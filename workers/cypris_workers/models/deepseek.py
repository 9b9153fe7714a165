"""DeepSeek V2, V3 and R1: latent attention, and a mixture of experts in all but the first layers."""

import math
import re
from collections.abc import Collection
from dataclasses import replace
from typing import Annotated, ClassVar, Literal

from msgspec import Meta

from cypris_kernels.experts import Routing
from cypris_proto.config import ModelConfig
from cypris_workers.checkpoint.bounds import Count, Factor, Size
from cypris_workers.checkpoint.expert_sources import of_experts
from cypris_workers.checkpoint.sources import Source
from cypris_workers.layers.experts import Mixture
from cypris_workers.layers.latent_attention import LatentAttention, LatentShape
from cypris_workers.layers.rotary import Rotary, YarnRotary
from cypris_workers.models.causal_lm import Layer, PreNormLayer
from cypris_workers.models.config import DecoderConfig
from cypris_workers.models.native import Names, Native

Method = Literal["greedy", "group_limited_greedy", "noaux_tc"]
Scores = Literal["softmax", "sigmoid"]


class DeepseekV2(Native, kw_only=True):
    ARCHITECTURES: ClassVar[Names] = ("DeepseekV2ForCausalLM",)
    MODEL_TYPES: ClassVar[Names] = ("deepseek_v2",)

    q_lora_rank: Count | None = 1536
    kv_lora_rank: Annotated[int, Meta(ge=2, le=512, multiple_of=2)] = 512
    qk_rope_head_dim: Annotated[int, Meta(ge=4, le=128, multiple_of=2)] = 64
    qk_nope_head_dim: Size = 128
    v_head_dim: Size = 128
    rope_interleave: bool = True
    attention_bias: bool = False

    moe_intermediate_size: Size
    num_experts_per_tok: Size
    n_routed_experts: Count | None = 64
    n_shared_experts: Count | None = 2
    first_k_dense_replace: Count = 0
    moe_layer_freq: Size = 1
    scoring_func: Scores = "softmax"
    topk_method: Method = "greedy"
    n_group: Size | None = None
    topk_group: Size | None = None
    norm_topk_prob: bool = False
    routed_scaling_factor: Factor = 1.0

    def decoder(self, options: ModelConfig) -> DecoderConfig:
        return replace(super().decoder(options), head_size=self.kv_lora_rank, latent=True, overflows_float16=True)

    @property
    def kv_heads(self) -> int:
        return 1

    @property
    def head_size(self) -> int:
        """As transformers has it: the lanes that turn."""
        return self.qk_rope_head_dim

    def layer(self, config: DecoderConfig, index: int) -> Layer:
        shape = LatentShape(
            query_rank=self.q_lora_rank,
            plain=self.qk_nope_head_dim,
            value=self.v_head_dim,
            scale=(self.qk_nope_head_dim + self.qk_rope_head_dim) ** -0.5 * _sharpening(config.rotary),
            interleaved=self.rope_interleave,
        )
        attention = LatentAttention(config, index, shape, bias=self.attention_bias)
        is_dense = index < self.first_k_dense_replace or index % self.moe_layer_freq
        experts = 0 if is_dense else self.n_routed_experts
        return PreNormLayer(attention, self.mixture(experts) if experts else self.mlp(), self.norm)

    def mixture(self, experts: int) -> Mixture:
        width, corrected = self.moe_intermediate_size, self.topk_method == "noaux_tc"
        routing = Routing(self.num_experts_per_tok, self.scoring_func, self.norm_topk_prob, self.routed_factor())
        if self.topk_method != "greedy" and self.n_group and self.topk_group:
            routing = routing._replace(groups=self.n_group, kept_groups=self.topk_group, group_best=1 + corrected)
        shared = width * (self.n_shared_experts or 0)
        return Mixture(
            self.hidden_size, width, experts, routing, self.activation, correction=corrected, shared_width=shared
        )

    def routed_factor(self) -> float:
        """V2's own code either renormalizes or scales."""
        return 1.0 if self.norm_topk_prob else self.routed_scaling_factor

    def source(self, name: str, shape: tuple[int, ...], stored: Collection[str]) -> Source:
        return of_experts(name.replace(".shared_expert.", ".shared_experts."), shape, stored)


class DeepseekV3(DeepseekV2, kw_only=True):
    ARCHITECTURES: ClassVar[Names] = ("DeepseekV3ForCausalLM",)
    MODEL_TYPES: ClassVar[Names] = ("deepseek_v3",)

    max_position_embeddings: Size = 4096
    num_nextn_predict_layers: Count = 1
    moe_intermediate_size: Size = 2048
    num_experts_per_tok: Size = 8
    n_routed_experts: Count | None = 256
    n_shared_experts: Count | None = 1
    first_k_dense_replace: Count = 3
    scoring_func: Scores = "sigmoid"
    topk_method: Method = "noaux_tc"
    n_group: Size | None = 8
    topk_group: Size | None = 4
    norm_topk_prob: bool = True
    routed_scaling_factor: Factor = 2.5

    def routed_factor(self) -> float:
        return self.routed_scaling_factor

    def ignores(self, name: str) -> bool:
        """The layers after the last predict further tokens."""
        layer = re.match(r"model\.layers\.(\d{1,9})\.", name)
        return layer is not None and 0 <= int(layer[1]) - self.num_hidden_layers < self.num_nextn_predict_layers


def _sharpening(rotary: Rotary) -> float:
    """YaRN's factor on the scores. Here it covers the lanes that do not turn as well."""
    if not isinstance(rotary, YarnRotary):
        return 1.0
    return (1 + 0.1 * rotary.mscale_all_dim * math.log(max(rotary.factor, 1))) ** 2
