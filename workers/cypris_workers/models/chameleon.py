"""Chameleon's language model: a Llama with a layer norm for each head, which writes only text."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import ClassVar

import torch
from torch import Tensor

from cypris_kernels.norm import LAYER
from cypris_proto.config import ModelConfig
from cypris_workers.checkpoint.bounds import Epsilon, Size
from cypris_workers.layers.attention import Attention
from cypris_workers.layers.batch import Batch
from cypris_workers.layers.norm import Norm
from cypris_workers.models.causal_lm import CausalLM, Ends, Layer, PreNormLayer
from cypris_workers.models.config import DecoderConfig
from cypris_workers.models.llama import Llama
from cypris_workers.models.model import Model
from cypris_workers.models.native import Names

HEAD_NORM_EPS = 1e-5
IMAGE_CODE = "IMGIMG"  # So begin the tokens that stand for the codes of an image.


class SwinLayer(PreNormLayer):
    """It has the same parts, but each norm follows its block."""

    def attend(self, stream: Tensor, update: Tensor | None, batch: Batch) -> Tensor:
        return self.input_layernorm.forward(self.self_attn.forward(_summed(stream, update), batch))

    def feed_forward(self, stream: Tensor, update: Tensor | None) -> Tensor:
        return self.post_attention_layernorm.forward(self.mlp.forward(_summed(stream, update)))


class TextWriter(CausalLM):
    def __init__(
        self, config: DecoderConfig, layers: Mapping[int, Layer], norm: Callable[[], Norm], codes: set[int]
    ) -> None:
        super().__init__(config, layers, norm, Ends())
        starts = sorted(code for code in codes if code - 1 not in codes)
        ends = sorted(code + 1 for code in codes if code + 1 not in codes)
        self._barred = list(map(slice, starts, ends))  # Published vocabularies have one run.

    def logits(self, stream: Tensor) -> Tensor:
        logits = super().logits(stream)
        for run in self._barred:
            logits[:, run].fill_(-torch.inf)
        return logits


class Chameleon(Llama, kw_only=True):
    ARCHITECTURES: ClassVar[Names] = ("ChameleonForConditionalGeneration",)
    MODEL_TYPES: ClassVar[Names] = ("chameleon",)

    num_key_value_heads: Size | None = 32
    max_position_embeddings: Size = 4096
    rms_norm_eps: Epsilon = 1e-5
    swin_norm: bool | None = False
    vocabulary_map: dict[str, int] | None = None

    def decoder(self, options: ModelConfig) -> DecoderConfig:
        return replace(super().decoder(options), head_norm=True)

    def build(self, config: DecoderConfig, held: range) -> Model:
        codes = {token for name, token in (self.vocabulary_map or {}).items() if name.startswith(IMAGE_CODE)}
        return TextWriter(config, {index: self.layer(config, index) for index in held}, self.norm, codes)

    def layer(self, config: DecoderConfig, index: int) -> Layer:
        return (SwinLayer if self.swin_norm else PreNormLayer)(self.attention(config, index), self.mlp(), self.norm)

    def attention(self, config: DecoderConfig, index: int) -> Attention:
        bias, norms = self.attention_bias, (self._head_norm(config.heads), self._head_norm(config.kv_heads))
        return Attention(config, index, qkv_bias=bias, output_bias=bias, norms=norms)

    def _head_norm(self, heads: int) -> Norm:
        return Norm((heads, self.head_size), HEAD_NORM_EPS, LAYER, bias=True)


def _summed(stream: Tensor, update: Tensor | None) -> Tensor:
    return stream if update is None else stream.add_(update)
