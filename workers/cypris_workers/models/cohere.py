"""Command-R and R+: attention and the MLP read one norm side by side."""

from dataclasses import replace
from typing import Any, ClassVar

from torch import Tensor, nn

from cypris_kernels.norm import LAYER
from cypris_proto.config import ModelConfig
from cypris_workers.checkpoint.bounds import Epsilon, Size
from cypris_workers.layers.attention import Attention
from cypris_workers.layers.batch import Batch
from cypris_workers.layers.norm import Norm
from cypris_workers.models.causal_lm import Ends, Layer
from cypris_workers.models.config import DecoderConfig
from cypris_workers.models.native import Names, Native


class ParallelLayer(Layer):
    def __init__(self, norm: Norm, self_attn: Attention, mlp: nn.Module) -> None:
        super().__init__()
        self.input_layernorm, self.self_attn, self.mlp = norm, self_attn, mlp

    def attend(self, stream: Tensor, update: Tensor | None, batch: Batch) -> Tensor:
        x = self.input_layernorm.forward(stream, update)
        return self.self_attn.forward(x, batch).add_(self.mlp.forward(x))

    def feed_forward(self, stream: Tensor, update: Tensor | None) -> Tensor | None:
        return update

    def blocks(self) -> tuple[list[nn.Module], list[nn.Module]]:
        return [self.self_attn, self.mlp], []


class Cohere(Native, kw_only=True):
    ARCHITECTURES: ClassVar[Names] = ("CohereForCausalLM",)
    MODEL_TYPES: ClassVar[Names] = ("cohere",)

    max_position_embeddings: Size = 8192
    rope_theta: float | None = 500000.0
    tie_word_embeddings: bool = True
    layer_norm_eps: Epsilon = 1e-5
    logit_scale: float = 0.0625
    attention_bias: bool = False
    use_qk_norm: bool | None = False

    @classmethod
    def keys_in(cls, raw: dict[str, Any]) -> dict[str, Any]:
        """The first releases state their context under a key of their own."""
        return raw | ({"max_position_embeddings": length} if (length := raw.get("model_max_length")) else {})

    def decoder(self, options: ModelConfig) -> DecoderConfig:
        return replace(super().decoder(options), head_norm=bool(self.use_qk_norm))

    def ends(self) -> Ends:
        return Ends(logit_scale=self.logit_scale)

    def layer(self, config: DecoderConfig, index: int) -> Layer:
        return ParallelLayer(self.norm(), self.attention(config, index), self.mlp())

    def attention(self, config: DecoderConfig, index: int) -> Attention:
        bias, size = self.attention_bias, self.head_size
        norms = (self.norm(config.heads, size), self.norm(config.kv_heads, size)) if self.use_qk_norm else None
        return Attention(config, index, qkv_bias=bias, output_bias=bias, norms=norms, interleaved=True)

    def norm(self, *shape: int) -> Norm:
        return Norm(shape or (self.hidden_size,), self.layer_norm_eps, LAYER)
