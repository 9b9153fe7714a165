"""Jamba: Mamba blocks with attention in a few layers, no positions, and experts in some of the MLPs."""

from collections.abc import Collection
from dataclasses import replace
from typing import Annotated, ClassVar, Literal

from msgspec import Meta

from cypris_kernels.experts import Routing
from cypris_kernels.mamba.convolution import MOST_TAPS
from cypris_kernels.mamba.scan import MOST_MODES
from cypris_proto.config import ModelConfig
from cypris_proto.errors import StartupError
from cypris_workers.checkpoint.bounds import Size
from cypris_workers.checkpoint.expert_sources import of_experts
from cypris_workers.checkpoint.sources import Source, renamed
from cypris_workers.layers.experts import Mixture
from cypris_workers.layers.mamba import Mamba
from cypris_workers.layers.rotary import Rotary, no_rotary
from cypris_workers.models.causal_lm import Layer, PreNormLayer
from cypris_workers.models.config import DecoderConfig, Recurrence
from cypris_workers.models.native import Names, Native

SPELLINGS = {
    "model.norm": "model.final_layernorm",
    "post_attention_layernorm": "pre_ff_layernorm",
    ".mlp.gate.": ".mlp.router.",
    ".mlp.": ".feed_forward.",
}


class Jamba(Native, kw_only=True):
    ARCHITECTURES: ClassVar[Names] = ("JambaForCausalLM",)
    MODEL_TYPES: ClassVar[Names] = ("jamba",)

    num_key_value_heads: Size | None = 8
    hidden_act: Literal["silu", "swish"] = "silu"
    max_position_embeddings: Size = 262144
    attn_layer_period: Size = 8
    attn_layer_offset: int = 4
    num_experts: Size = 16
    num_experts_per_tok: Size = 2
    expert_layer_period: Size = 2
    expert_layer_offset: int = 1
    mamba_expand: Size = 2
    mamba_d_state: Annotated[int, Meta(ge=1, le=MOST_MODES)] = 16
    mamba_d_conv: Annotated[int, Meta(ge=2, le=MOST_TAPS)] = 4
    mamba_dt_rank: Size | Literal["auto"] = "auto"
    mamba_conv_bias: bool = True
    mamba_proj_bias: bool = False

    def decoder(self, options: ModelConfig) -> DecoderConfig:
        layers = [index for index in range(self.num_hidden_layers) if not self.attends(index)]
        if len(layers) == self.num_hidden_layers:
            raise StartupError("attn_layer_offset in config.json leaves no attention layer, and Jamba needs one")
        recurrence = Recurrence(layers, self.mamba_expand * self.hidden_size, self.mamba_d_state, self.mamba_d_conv)
        return replace(super().decoder(options), recurrence=recurrence)

    def attends(self, index: int) -> bool:
        return index % self.attn_layer_period == self.attn_layer_offset

    def rotary(self, options: ModelConfig) -> Rotary:
        return no_rotary(self.max_position_embeddings, options)

    def rotary_size(self) -> int:
        return 0

    def layer(self, config: DecoderConfig, index: int) -> Layer:
        mixer = self.attention(config, index) if self.attends(index) else self.mamba(config, index)
        has_experts = self.num_experts > 1 and index % self.expert_layer_period == self.expert_layer_offset
        return PreNormLayer(mixer, self.mixture() if has_experts else self.mlp(), self.norm)

    def mixture(self) -> Mixture:
        routing = Routing(self.num_experts_per_tok, renormalized=False)
        return Mixture(self.hidden_size, self.intermediate_size, self.num_experts, routing, self.activation)

    def mamba(self, config: DecoderConfig, index: int) -> Mamba:
        rank = -(-self.hidden_size // 16) if self.mamba_dt_rank == "auto" else self.mamba_dt_rank
        return Mamba(config, index, rank, self.rms_norm_eps, bias=self.mamba_proj_bias, conv_bias=self.mamba_conv_bias)

    def source(self, name: str, shape: tuple[int, ...], stored: Collection[str]) -> Source:
        if ".self_attn." in name and not self.attends(int(name.split(".")[2])):
            name = name.replace(".self_attn.", ".mamba.")
        return of_experts(renamed(name, SPELLINGS), shape, stored)
