"""GPT-2: learned positions, and matrices that are stored as [inputs, outputs]."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any, ClassVar

import torch

from cypris_kernels.norm import LAYER
from cypris_proto.config import ModelConfig
from cypris_workers.checkpoint.bounds import Epsilon
from cypris_workers.checkpoint.sources import Source, joined, of_conv1d, renamed
from cypris_workers.layers.attention import Attention
from cypris_workers.layers.mlp import Mlp
from cypris_workers.layers.norm import Norm
from cypris_workers.layers.rotary import Rotary, no_rotary
from cypris_workers.models.causal_lm import Ends
from cypris_workers.models.config import DecoderConfig
from cypris_workers.models.native import Names, Native

KEYS = {
    "hidden_size": "n_embd",
    "num_hidden_layers": "n_layer",
    "num_attention_heads": "n_head",
    "max_position_embeddings": "n_positions",
    "hidden_act": "activation_function",
}
SPELLINGS = {
    "model.embed_tokens": "transformer.wte",
    "model.embed_positions": "transformer.wpe",
    "model.norm": "transformer.ln_f",
    "model.layers": "transformer.h",
    "input_layernorm": "ln_1",
    "post_attention_layernorm": "ln_2",
    "self_attn": "attn",
    "o_proj": "c_proj",
    "up_proj": "c_fc",
    "down_proj": "c_proj",
}


class Gpt2(Native, kw_only=True):
    ARCHITECTURES: ClassVar[Names] = ("GPT2LMHeadModel",)
    MODEL_TYPES: ClassVar[Names] = ("gpt2",)

    hidden_act: str = "gelu_new"
    tie_word_embeddings: bool = True
    layer_norm_epsilon: Epsilon = 1e-5
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False

    @classmethod
    def keys_in(cls, raw: dict[str, Any]) -> dict[str, Any]:
        keys = raw | {ours: raw[theirs] for ours, theirs in KEYS.items() if theirs in raw}
        width = raw.get("n_inner") or (isinstance(hidden := keys.get("hidden_size"), int) and 4 * hidden)
        return keys | {"intermediate_size": width, "num_key_value_heads": None}

    def decoder(self, options: ModelConfig) -> DecoderConfig:
        """Its logits lie around -100, where bfloat16 has steps of 0.5."""
        return replace(super().decoder(options), narrowed_dtype=torch.float16)

    def rotary(self, options: ModelConfig) -> Rotary:
        return no_rotary(self.max_position_embeddings, options)

    def rotary_size(self) -> int:
        return 0

    def ends(self) -> Ends:
        return Ends(learned_positions=self.max_position_embeddings)

    def attention(self, config: DecoderConfig, index: int) -> Attention:
        scale = self.head_size**-0.5 if self.scale_attn_weights else 1
        scale /= index + 1 if self.scale_attn_by_inverse_layer_idx else 1
        return Attention(config, index, qkv_bias=True, output_bias=True, scale=scale)

    def mlp(self) -> Mlp:
        return Mlp(self.hidden_size, self.intermediate_size, self.activation, gated=False, bias=True)

    def norm(self, *shape: int) -> Norm:
        return Norm(shape or (self.hidden_size,), self.layer_norm_epsilon, LAYER, bias=True)

    def source(self, name: str, shape: tuple[int, ...], stored: Collection[str]) -> Source:
        theirs = renamed(name, SPELLINGS).removeprefix("transformer." if "ln_f.weight" in stored else "")
        parts = dict.fromkeys(("q_proj", "k_proj", "v_proj"), self.hidden_size)
        source = joined(theirs, shape, "c_attn", parts) or Source(theirs, shape)
        return of_conv1d(source, stored) if "_proj.weight" in name else source

    def ignores(self, name: str) -> bool:
        return name.endswith((".attn.bias", ".attn.masked_bias"))  # The causal mask.
