"""Persimmon: layer norms, also of each head, and one matrix that has each head's query, key and value in turn."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any, ClassVar

import torch

from cypris_kernels.norm import LAYER
from cypris_proto.config import ModelConfig
from cypris_workers.checkpoint.bounds import Epsilon, Size
from cypris_workers.checkpoint.sources import Source, renamed, rows_of
from cypris_workers.layers.attention import Attention
from cypris_workers.layers.mlp import Mlp
from cypris_workers.layers.norm import Norm
from cypris_workers.models.config import DecoderConfig
from cypris_workers.models.native import Names, Native

SPELLINGS = {
    "model.norm": "model.final_layernorm",
    "q_norm": "q_layernorm",
    "k_norm": "k_layernorm",
    "o_proj": "dense",
    "up_proj": "dense_h_to_4h",
    "down_proj": "dense_4h_to_h",
}


class Persimmon(Native, kw_only=True):
    ARCHITECTURES: ClassVar[Names] = ("PersimmonForCausalLM",)
    MODEL_TYPES: ClassVar[Names] = ("persimmon",)
    TURNS_PART_OF_A_HEAD: ClassVar[bool] = True

    hidden_act: str = "relu2"
    max_position_embeddings: Size = 16384
    partial_rotary_factor: float | None = 0.5
    layer_norm_eps: Epsilon = 1e-5
    qk_layernorm: bool = True

    @classmethod
    def keys_in(cls, raw: dict[str, Any]) -> dict[str, Any]:
        return raw | {"num_key_value_heads": None}

    def decoder(self, options: ModelConfig) -> DecoderConfig:
        return replace(super().decoder(options), head_norm=self.qk_layernorm)

    def attention(self, config: DecoderConfig, index: int) -> Attention:
        norms = (self.norm(self.head_size), self.norm(self.head_size)) if self.qk_layernorm else None
        return Attention(config, index, qkv_bias=True, output_bias=True, norms=norms)

    def mlp(self) -> Mlp:
        return Mlp(self.hidden_size, self.intermediate_size, self.activation, gated=False, bias=True)

    def norm(self, *shape: int) -> Norm:
        return Norm(shape or (self.hidden_size,), self.layer_norm_eps, LAYER, bias=True)

    def source(self, name: str, shape: tuple[int, ...], stored: Collection[str]) -> Source:
        for turn, part in enumerate(("q_proj", "k_proj", "v_proj")):
            if part in name:
                rows = torch.arange(3 * shape[0]).view(-1, 3, self.head_size)[:, turn].flatten()
                return rows_of(name.replace(part, "query_key_value"), 3 * shape[0], rows, shape)
        return Source(renamed(name, SPELLINGS), shape)
