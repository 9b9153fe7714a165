"""The config keys and the wiring that native families start from.

transformers takes seconds to import, so these read config.json themselves, in its old and new spellings. The tests
hold the result to transformers' own.
"""

from collections.abc import Collection
from typing import Annotated, Any, ClassVar

import msgspec
from msgspec import Meta, Struct
from torch import nn

from cypris_kernels.activation import ACTIVATIONS, Activation
from cypris_proto.config import ModelConfig
from cypris_proto.errors import StartupError
from cypris_workers.checkpoint.bounds import Epsilon, Size
from cypris_workers.checkpoint.sources import Source
from cypris_workers.layers.attention import Attention
from cypris_workers.layers.mlp import Mlp
from cypris_workers.layers.norm import Norm
from cypris_workers.layers.rotary import Rotary, parse_rotary
from cypris_workers.models.causal_lm import CausalLM, Ends, Layer, PreNormLayer
from cypris_workers.models.config import DecoderConfig, check_heads
from cypris_workers.models.model import Model

Depth = Annotated[int, Meta(ge=1, le=1024)]  # Layers, which are built one by one.
Names = tuple[str, ...]


class Native(Struct, kw_only=True):
    """Fields are the keys that a family reads, with the values that they have when absent. The wiring is Llama's."""

    ARCHITECTURES: ClassVar[Names]
    MODEL_TYPES: ClassVar[Names]
    TURNS_PART_OF_A_HEAD: ClassVar[bool] = False

    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Depth
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    hidden_act: str = "silu"
    max_position_embeddings: Size = 2048
    rms_norm_eps: Epsilon = 1e-6
    tie_word_embeddings: bool = False
    rope_theta: float | None = None
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None  # transformers 5 writes this in place of the two above,
    dtype: str | None = None  # and this in place of torch_dtype.
    torch_dtype: str | None = None
    partial_rotary_factor: float | None = None

    @classmethod
    def keys_in(cls, raw: dict[str, Any]) -> dict[str, Any]:
        return raw

    def decoder(self, options: ModelConfig) -> DecoderConfig:
        check_heads(self.num_attention_heads, self.kv_heads, self.head_size)
        return DecoderConfig(
            architecture=self.ARCHITECTURES[0],
            vocab_size=self.vocab_size,
            hidden=self.hidden_size,
            mlp_width=self.intermediate_size,
            heads=self.num_attention_heads,
            kv_heads=self.kv_heads,
            head_size=self.head_size,
            windows=self.windows(),
            rotary=self.rotary(options),
            rotary_size=self.rotary_size(),
            tied_head=self.tie_word_embeddings,
            dtype=self.dtype or self.torch_dtype,
        )

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def activation(self) -> Activation:
        if self.hidden_act not in ACTIVATIONS:
            raise StartupError(f"config.json has hidden_act {self.hidden_act!r}, and not {', '.join(ACTIVATIONS)}")
        return ACTIVATIONS[self.hidden_act]

    def windows(self) -> list[int | None]:
        return [None] * self.num_hidden_layers

    def windows_by_type(self, layer_types: list[str], window: int | None) -> list[int | None]:
        if (count := len(layer_types)) != self.num_hidden_layers:
            raise StartupError(
                f"config.json has {count} layer_types, but num_hidden_layers is {self.num_hidden_layers}"
            )
        if unknown := set(layer_types) - {"full_attention", "sliding_attention"}:
            raise StartupError(f"config.json has the layer type {min(unknown)!r}, which this family does not support")
        return [window if kind == "sliding_attention" else None for kind in layer_types]

    def rope_keys(self) -> dict[str, Any]:
        """As transformers 5 spells them."""
        own, new = self.rope_scaling or self.rope_parameters or {}, self.rope_parameters or {}
        return own | {
            "rope_theta": own.get("rope_theta") or new.get("rope_theta") or self.rope_theta or 10000.0,
            "partial_rotary_factor": own.get("partial_rotary_factor") or self.partial_rotary_factor or 1,
        }

    def rotary(self, options: ModelConfig) -> Rotary:
        return parse_rotary(self.rope_keys(), self.max_position_embeddings, self.rotary_size(), options)

    def rotary_size(self) -> int:
        share = self.rope_keys()["partial_rotary_factor"]
        if share != 1 and not self.TURNS_PART_OF_A_HEAD:
            raise StartupError("config.json has a partial_rotary_factor, which this family does not support")
        if not isinstance(share, int | float) or not 2 <= self.head_size * share <= self.head_size:
            raise StartupError(f"config.json has the partial_rotary_factor {share!r}, which is no part of a head")
        if (size := int(self.head_size * share)) % 2:
            raise StartupError(f"the partial_rotary_factor of config.json turns {size} lanes, which make no pairs")
        return size

    def build(self, config: DecoderConfig, held: range) -> Model:
        return CausalLM(config, {index: self.layer(config, index) for index in held}, self.norm, self.ends())

    def ends(self) -> Ends:
        return Ends()

    def layer(self, config: DecoderConfig, index: int) -> Layer:
        return PreNormLayer(self.attention(config, index), self.mlp(), self.norm)

    def attention(self, config: DecoderConfig, index: int) -> Attention:
        return Attention(config, index)

    def mlp(self) -> nn.Module:
        return Mlp(self.hidden_size, self.intermediate_size, self.activation)

    def norm(self, *shape: int) -> Norm:
        """By default, of the residual stream."""
        return Norm(shape or (self.hidden_size,), self.rms_norm_eps)

    def source(self, name: str, shape: tuple[int, ...], stored: Collection[str]) -> Source:
        return Source(name, shape)

    def ignores(self, name: str) -> bool:
        return False


def read_keys(family: type[Native], raw: dict[str, Any]) -> Native:
    try:
        return msgspec.convert(family.keys_in(raw), family, strict=False)
    except msgspec.ValidationError as error:
        raise StartupError(f"config.json is not that of a {family.ARCHITECTURES[0]}: {error}") from None
