"""BERT, RoBERTa, XLM-RoBERTa, CamemBERT and DistilBERT. They only pool."""

import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any, ClassVar

import torch

from cypris_kernels.norm import LAYER
from cypris_proto.config import ModelConfig
from cypris_proto.errors import StartupError
from cypris_workers.checkpoint.bounds import Count, Epsilon, Size
from cypris_workers.checkpoint.sources import Source, has_layer, renamed
from cypris_workers.layers.attention import Attention
from cypris_workers.layers.mlp import Mlp
from cypris_workers.layers.norm import Norm
from cypris_workers.layers.rotary import Rotary, no_rotary
from cypris_workers.models.causal_lm import Ends
from cypris_workers.models.config import DecoderConfig
from cypris_workers.models.encoder import Encoder, PostNormLayer
from cypris_workers.models.model import Model
from cypris_workers.models.native import Names, Native

EMBEDDINGS = {
    "model.embed_tokens": "embeddings.word_embeddings",
    "model.embed_positions": "embeddings.position_embeddings",
    "embed_segments": "embeddings.token_type_embeddings",
}
OPENING_NORM = re.compile(r"model\.(?:layers\.(\d+)\.input_layernorm|norm)")
OLD_NORMS = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}
UNUSED = ("embeddings.position_ids", "embeddings.token_type_ids", "pooler.", "classifier.", "pre_classifier.")
UNUSED_HEADS = ("cls.", "lm_head.", "qa_outputs.", "vocab_")


class Bert(Native, kw_only=True):
    ARCHITECTURES: ClassVar[Names] = ("BertModel",)
    MODEL_TYPES: ClassVar[Names] = ("bert",)
    PREFIX: ClassVar[str] = "bert."  # Of the encoder's tensors, beside a head.
    CLASSIFIER: ClassVar[Names] = ("bert.pooler.dense", "Tanh", "classifier")
    SPELLINGS: ClassVar[dict[str, str]] = {
        "model.layers": "encoder.layer",
        "self_attn.q_proj": "attention.self.query",
        "self_attn.k_proj": "attention.self.key",
        "self_attn.v_proj": "attention.self.value",
        "self_attn.o_proj": "attention.output.dense",
        "post_attention_layernorm": "attention.output.LayerNorm",
        "mlp.up_proj": "intermediate.dense",
        "mlp.down_proj": "output.dense",
        "closing_norm": "output.LayerNorm",
    }

    hidden_act: str = "gelu"
    max_position_embeddings: Size = 512
    layer_norm_eps: Epsilon = 1e-12
    type_vocab_size: Count = 2
    position_embedding_type: str | None = None

    @classmethod
    def keys_in(cls, raw: dict[str, Any]) -> dict[str, Any]:
        return raw | {"num_key_value_heads": None, "head_dim": None}

    @property
    def skipped_token(self) -> int | None:
        return None

    def decoder(self, options: ModelConfig) -> DecoderConfig:
        """Its activations are small, and float16 keeps three more bits of them than bfloat16."""
        if (kind := self.position_embedding_type) not in (None, "absolute"):
            raise StartupError(f"config.json has the position_embedding_type {kind!r}; only 'absolute' is supported")
        return replace(super().decoder(options), has_segments=self.type_vocab_size > 1, narrowed_dtype=torch.float16)

    def rotary(self, options: ModelConfig) -> Rotary:
        unused = 0 if self.skipped_token is None else self.skipped_token + 1
        if unused >= self.max_position_embeddings:
            raise StartupError("config.json has no positions after its pad_token_id")
        return no_rotary(self.max_position_embeddings - unused, options)

    def rotary_size(self) -> int:
        return 0

    def build(self, config: DecoderConfig, held: range) -> Model:
        layers = {index: PostNormLayer(self.attention(config, index), self.mlp(), self.norm) for index in held}
        ends = Ends(learned_positions=self.max_position_embeddings)
        return Encoder(config, layers, self.norm, ends, self.type_vocab_size, self.skipped_token)

    def attention(self, config: DecoderConfig, index: int) -> Attention:
        return Attention(config, index, qkv_bias=True, output_bias=True)

    def mlp(self) -> Mlp:
        return Mlp(self.hidden_size, self.intermediate_size, self.activation, gated=False, bias=True)

    def norm(self, *shape: int) -> Norm:
        return Norm(shape or (self.hidden_size,), self.layer_norm_eps, LAYER, bias=True)

    def source(self, name: str, shape: tuple[int, ...], stored: Collection[str]) -> Source:
        theirs = renamed(OPENING_NORM.sub(self._norm_before, name), EMBEDDINGS | self.SPELLINGS)
        if has_layer(stored, f"{self.PREFIX}embeddings.word_embeddings"):
            theirs = self.PREFIX + theirs
        return Source(old if (old := renamed(theirs, OLD_NORMS)) in stored else theirs, shape)

    def ignores(self, name: str) -> bool:
        return name.removeprefix(self.PREFIX).startswith(UNUSED + UNUSED_HEADS)

    def _norm_before(self, opening: re.Match[str]) -> str:
        layer = int(opening[1] or self.num_hidden_layers)
        return f"model.layers.{layer - 1}.closing_norm" if layer else "embeddings.LayerNorm"


class Roberta(Bert, kw_only=True):
    ARCHITECTURES: ClassVar[Names] = ("RobertaModel",)
    MODEL_TYPES: ClassVar[Names] = ("roberta", "xlm-roberta", "camembert")
    PREFIX: ClassVar[str] = "roberta."
    CLASSIFIER: ClassVar[Names] = ("classifier.dense", "Tanh", "classifier.out_proj")

    pad_token_id: Count = 1

    @property
    def skipped_token(self) -> int | None:
        return self.pad_token_id


class DistilBert(Bert, kw_only=True):
    ARCHITECTURES: ClassVar[Names] = ("DistilBertModel",)
    MODEL_TYPES: ClassVar[Names] = ("distilbert",)
    PREFIX: ClassVar[str] = "distilbert."
    CLASSIFIER: ClassVar[Names] = ("pre_classifier", "ReLU", "classifier")
    SPELLINGS: ClassVar[dict[str, str]] = {
        "model.layers": "transformer.layer",
        "self_attn.o_proj": "attention.out_lin",
        "self_attn": "attention",
        "post_attention_layernorm": "sa_layer_norm",
        "mlp.up_proj": "ffn.lin1",
        "mlp.down_proj": "ffn.lin2",
        "_proj.": "_lin.",
        "closing_norm": "output_layer_norm",
    }

    @classmethod
    def keys_in(cls, raw: dict[str, Any]) -> dict[str, Any]:
        keys = {"hidden_size": "dim", "intermediate_size": "hidden_dim", "hidden_act": "activation"}
        keys |= {"num_hidden_layers": "n_layers", "num_attention_heads": "n_heads"}
        own = {ours: raw[theirs] for ours, theirs in keys.items() if theirs in raw}
        return super().keys_in(raw | own | {"type_vocab_size": 0, "layer_norm_eps": 1e-12})


ENCODERS = {name: family for family in (Bert, Roberta, DistilBert) for name in family.MODEL_TYPES}
