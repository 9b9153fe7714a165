"""Gemma. From the second on, it has a norm on both sides of each block, and windows in most layers."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, ClassVar

import msgspec
from torch import Tensor, nn

from cypris_kernels.norm import NormStyle
from cypris_proto.config import ModelConfig
from cypris_proto.errors import StartupError
from cypris_workers.checkpoint.bounds import Factor, Size
from cypris_workers.checkpoint.sources import Source
from cypris_workers.layers.attention import Attention
from cypris_workers.layers.batch import Batch
from cypris_workers.layers.norm import Norm
from cypris_workers.layers.rotary import LinearRotary, Rotary, parse_rotary
from cypris_workers.models.causal_lm import Ends, Layer
from cypris_workers.models.config import DecoderConfig
from cypris_workers.models.native import Names, Native


class SandwichLayer(Layer):
    def __init__(self, self_attn: Attention, mlp: nn.Module, norm: Callable[[], Norm]) -> None:
        super().__init__()
        self.input_layernorm, self.self_attn, self.post_attention_layernorm = norm(), self_attn, norm()
        self.pre_feedforward_layernorm, self.mlp, self.post_feedforward_layernorm = norm(), mlp, norm()

    def attend(self, stream: Tensor, update: Tensor | None, batch: Batch) -> Tensor:
        x = self.input_layernorm.forward(stream, update)
        return self.post_attention_layernorm.forward(self.self_attn.forward(x, batch))

    def feed_forward(self, stream: Tensor, update: Tensor | None) -> Tensor:
        x = self.pre_feedforward_layernorm.forward(stream, update)
        return self.post_feedforward_layernorm.forward(self.mlp.forward(x))

    def blocks(self) -> tuple[list[nn.Module], list[nn.Module]]:
        return [self.self_attn], [self.mlp]


class Gemma(Native, kw_only=True):
    ARCHITECTURES: ClassVar[Names] = ("GemmaForCausalLM",)
    MODEL_TYPES: ClassVar[Names] = ("gemma",)

    vocab_size: Size = 256000
    num_attention_heads: Size = 16
    num_key_value_heads: Size | None = 16
    head_dim: Size | None = 256
    hidden_act: str = "gelu_pytorch_tanh"
    max_position_embeddings: Size = 8192
    tie_word_embeddings: bool = True
    attention_bias: bool = False
    use_bidirectional_attention: bool | None = None

    @classmethod
    def keys_in(cls, raw: dict[str, Any]) -> dict[str, Any]:
        """The first releases say gelu, and mean its approximation."""
        return raw | ({"hidden_act": "gelu_pytorch_tanh"} if raw.get("hidden_act") == "gelu" else {})

    def decoder(self, options: ModelConfig) -> DecoderConfig:
        if self.use_bidirectional_attention:
            raise StartupError("config.json has use_bidirectional_attention: this model embeds, and does not generate")
        return super().decoder(options)

    def ends(self) -> Ends:
        return Ends(embedding_scale=self.hidden_size**0.5)

    def attention(self, config: DecoderConfig, index: int) -> Attention:
        return Attention(config, index, qkv_bias=self.attention_bias, output_bias=self.attention_bias)

    def norm(self, *shape: int) -> Norm:
        return Norm(shape or (self.hidden_size,), self.rms_norm_eps, NormStyle(plus_one=True))


class Gemma2(Gemma, kw_only=True):
    ARCHITECTURES: ClassVar[Names] = ("Gemma2ForCausalLM",)
    MODEL_TYPES: ClassVar[Names] = ("gemma2",)

    num_attention_heads: Size = 8
    num_key_value_heads: Size | None = 4
    hidden_act: str = msgspec.field(default="gelu_pytorch_tanh", name="hidden_activation")
    query_pre_attn_scalar: Factor = 256
    sliding_window: Size | None = 4096
    sliding_window_pattern: Size = 2  # The last of each so many layers sees everything.
    layer_types: list[str] | None = None
    attn_logit_softcapping: Factor | None = 50.0
    final_logit_softcapping: Factor | None = 30.0

    def decoder(self, options: ModelConfig) -> DecoderConfig:
        return replace(super().decoder(options), overflows_float16=True)

    def windows(self) -> list[int | None]:
        if self.layer_types:
            return self.windows_by_type(self.layer_types, self.sliding_window)
        numbers = range(1, self.num_hidden_layers + 1)
        return [self.sliding_window if number % self.sliding_window_pattern else None for number in numbers]

    def ends(self) -> Ends:
        return replace(super().ends(), logit_cap=self.final_logit_softcapping)

    def layer(self, config: DecoderConfig, index: int) -> Layer:
        return SandwichLayer(self.attention(config, index), self.mlp(), self.norm)

    def attention(self, config: DecoderConfig, index: int) -> Attention:
        return Attention(
            config,
            index,
            qkv_bias=self.attention_bias,
            output_bias=self.attention_bias,
            norms=(self.norm(self.head_size), self.norm(self.head_size)) if config.head_norm else None,
            scale=self.query_pre_attn_scalar**-0.5,
            soft_cap=self.attn_logit_softcapping,
        )


class Gemma3(Gemma2, kw_only=True):
    ARCHITECTURES: ClassVar[Names] = ("Gemma3ForCausalLM",)
    MODEL_TYPES: ClassVar[Names] = ("gemma3_text",)

    vocab_size: Size = 262208
    max_position_embeddings: Size = 131072
    sliding_window_pattern: Size = 6
    attn_logit_softcapping: Factor | None = None
    final_logit_softcapping: Factor | None = None
    rope_theta: float | None = 1e6
    rope_local_base_freq: Factor = 1e4
    window_rope_parameters: dict[str, Any] | None = None

    @classmethod
    def keys_in(cls, raw: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(by_type := raw.get("rope_parameters"), dict):
            return raw
        full, sliding = by_type.get("full_attention"), by_type.get("sliding_attention")
        return raw | {"rope_parameters": full, "window_rope_parameters": sliding}

    def decoder(self, options: ModelConfig) -> DecoderConfig:
        """--rope-scaling and --rope-theta are for the layers that see everything."""
        keys = {"rope_theta": self.rope_local_base_freq} | (self.window_rope_parameters or {})
        plain = msgspec.structs.replace(options, rope_scaling=None, rope_theta=None)
        windowed = parse_rotary(keys, self.max_position_embeddings, self.rotary_size(), plain)
        return replace(super().decoder(options), head_norm=True, window_rotary=windowed)

    def rotary(self, options: ModelConfig) -> Rotary:
        """Its length already has the scaling in it."""
        rotary = super().rotary(options)
        if not isinstance(rotary, LinearRotary) or options.rope_scaling is not None:
            return rotary
        return msgspec.structs.replace(
            rotary, max_position_embeddings=int(self.max_position_embeddings / rotary.factor)
        )

    def source(self, name: str, shape: tuple[int, ...], stored: Collection[str]) -> Source:
        """A checkpoint whose config.json was cut down to the text model may keep its prefix, and its tower."""
        if "language_model.model.norm.weight" in stored:
            return Source(f"language_model.{name}", shape)
        if "model.language_model.norm.weight" in stored:
            return Source(name.replace("model.", "model.language_model.", 1), shape)
        return Source(name, shape)

    def ignores(self, name: str) -> bool:
        return name.removeprefix("model.").startswith(("vision_tower.", "multi_modal_projector."))
