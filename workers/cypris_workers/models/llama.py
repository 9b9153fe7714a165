"""Llama, and the families that differ from it only in their biases, windows and head norms."""

from dataclasses import replace
from typing import ClassVar

from cypris_proto.config import ModelConfig
from cypris_workers.checkpoint.bounds import Size
from cypris_workers.layers.attention import Attention
from cypris_workers.layers.mlp import Mlp
from cypris_workers.models.config import DecoderConfig
from cypris_workers.models.native import Names, Native


class Llama(Native, kw_only=True):
    ARCHITECTURES: ClassVar[Names] = ("LlamaForCausalLM",)
    MODEL_TYPES: ClassVar[Names] = ("llama",)

    attention_bias: bool = False
    mlp_bias: bool = False

    def attention(self, config: DecoderConfig, index: int) -> Attention:
        return Attention(config, index, qkv_bias=self.attention_bias, output_bias=self.attention_bias)

    def mlp(self) -> Mlp:
        return Mlp(self.hidden_size, self.intermediate_size, self.activation, bias=self.mlp_bias)


class Mistral(Native, kw_only=True):
    ARCHITECTURES: ClassVar[Names] = ("MistralForCausalLM",)
    MODEL_TYPES: ClassVar[Names] = ("mistral",)

    num_key_value_heads: Size | None = 8
    max_position_embeddings: Size = 131072
    sliding_window: Size | None = 4096
    layer_types: list[str] | None = None

    def windows(self) -> list[int | None]:
        types = self.layer_types or ["sliding_attention"] * self.num_hidden_layers
        return self.windows_by_type(types, self.sliding_window)


class Ministral(Mistral, kw_only=True):
    """What transformers calls a Mistral with `layer_types`."""

    ARCHITECTURES: ClassVar[Names] = ("MinistralForCausalLM",)
    MODEL_TYPES: ClassVar[Names] = ("ministral",)


class Qwen2(Native, kw_only=True):
    ARCHITECTURES: ClassVar[Names] = ("Qwen2ForCausalLM",)
    MODEL_TYPES: ClassVar[Names] = ("qwen2",)

    max_position_embeddings: Size = 32768
    use_sliding_window: bool = False
    sliding_window: int | None = 4096
    max_window_layers: int = 28
    layer_types: list[str] | None = None

    def windows(self) -> list[int | None]:
        window = self.sliding_window if self.use_sliding_window else None
        if self.layer_types:
            return self.windows_by_type(self.layer_types, window)
        return [window if layer >= self.max_window_layers else None for layer in range(self.num_hidden_layers)]

    def attention(self, config: DecoderConfig, index: int) -> Attention:
        return Attention(config, index, qkv_bias=True)


class Qwen3(Qwen2, kw_only=True):
    ARCHITECTURES: ClassVar[Names] = ("Qwen3ForCausalLM",)
    MODEL_TYPES: ClassVar[Names] = ("qwen3",)

    head_dim: Size | None = 128
    attention_bias: bool = False

    def decoder(self, options: ModelConfig) -> DecoderConfig:
        return replace(super().decoder(options), head_norm=True)

    def attention(self, config: DecoderConfig, index: int) -> Attention:
        bias, norms = self.attention_bias, (self.norm(self.head_size), self.norm(self.head_size))
        return Attention(config, index, qkv_bias=bias, output_bias=bias, norms=norms)
