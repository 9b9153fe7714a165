"""Reads config.json, in its old and new spellings, into one shape.

transformers takes seconds to import, so the families that we implement are read here, and the tests
hold the result to transformers' own.
"""

from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from cypris_proto.config import ModelConfig
from cypris_proto.errors import StartupError
from cypris_workers.layers.rotary import AnyRotary, DividedRotary, Rotary

Size = Annotated[int, Meta(ge=1)]

LARGEST_HEAD = 256


@dataclass(frozen=True)
class DecoderConfig:
    architecture: str
    vocab_size: int
    hidden: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_size: int
    windows: list[int | None]  # Per layer; None attends to everything.
    rotary: Rotary
    norm_eps: float
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    head_norm: bool
    tied_head: bool
    dtype: str | None


class Llama(Struct, kw_only=True):
    """The keys that a family reads, with the values that they have when absent."""

    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    hidden_act: str = "silu"
    max_position_embeddings: Size = 2048
    rms_norm_eps: float = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    rope_theta: float | None = None
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None  # transformers 5 writes this in place of the two above,
    dtype: str | None = None  # and this in place of torch_dtype.
    torch_dtype: str | None = None
    partial_rotary_factor: float | None = None

    def windows(self) -> list[int | None]:
        return [None] * self.num_hidden_layers


class Mistral(Llama, kw_only=True):
    num_key_value_heads: Size | None = 8
    max_position_embeddings: Size = 131072
    sliding_window: Size | None = 4096
    layer_types: list[str] | None = None

    def windows(self) -> list[int | None]:
        return _by_type(self.layer_types or ["sliding_attention"] * self.num_hidden_layers, self.sliding_window)


class Ministral(Mistral, kw_only=True):
    """What transformers calls a Mistral with `layer_types`."""


class Qwen2(Llama, kw_only=True):
    max_position_embeddings: Size = 32768
    use_sliding_window: bool = False
    sliding_window: int | None = 4096
    max_window_layers: int = 28
    layer_types: list[str] | None = None

    def windows(self) -> list[int | None]:
        window = self.sliding_window if self.use_sliding_window else None
        if self.layer_types:
            return _by_type(self.layer_types, window)
        return [window if layer >= self.max_window_layers else None for layer in range(self.num_hidden_layers)]


class Qwen3(Qwen2, kw_only=True):
    head_dim: Size | None = 128


FAMILIES: dict[str, type[Llama]] = {
    family.__name__.lower(): family for family in (Llama, Mistral, Ministral, Qwen2, Qwen3)
}


def parse_config(raw: dict[str, Any], options: ModelConfig) -> DecoderConfig:
    architecture, family = _identify(raw)
    try:
        keys = msgspec.convert(raw, family, strict=False)
    except msgspec.ValidationError as error:
        raise StartupError(f"config.json is not that of a {architecture}: {error}") from None
    heads = keys.num_attention_heads
    kv_heads, head_size = keys.num_key_value_heads or heads, keys.head_dim or keys.hidden_size // heads
    if keys.hidden_act not in ("silu", "swish"):
        raise StartupError(f"config.json has hidden_act {keys.hidden_act!r}; only silu is supported")
    if heads % kv_heads:
        raise StartupError(f"config.json has {heads} attention heads, which {kv_heads} KV heads do not divide")
    if head_size % 2 or not 4 <= head_size <= LARGEST_HEAD:
        raise StartupError(f"the head size is {head_size}; even sizes from 4 to {LARGEST_HEAD} are supported")
    rotary = _parse_rotary(keys, options)
    if isinstance(rotary, DividedRotary) and len(rotary.divisors) != head_size // 2:
        raise StartupError(f"RoPE has {len(rotary.divisors)} divisors, but the head size implies {head_size // 2}")
    return DecoderConfig(
        architecture=architecture,
        vocab_size=keys.vocab_size,
        hidden=keys.hidden_size,
        mlp_width=keys.intermediate_size,
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        windows=keys.windows(),
        rotary=rotary,
        norm_eps=keys.rms_norm_eps,
        qkv_bias=family is Qwen2 or (keys.attention_bias and family in (Llama, Qwen3)),
        output_bias=keys.attention_bias and family in (Llama, Qwen3),
        mlp_bias=keys.mlp_bias and family is Llama,
        head_norm=family is Qwen3,
        tied_head=keys.tie_word_embeddings,
        dtype=keys.dtype or keys.torch_dtype,
    )


def _by_type(layer_types: list[str], window: int | None) -> list[int | None]:
    if unknown := set(layer_types) - {"full_attention", "sliding_attention"}:
        raise StartupError(f"config.json has the layer type {min(unknown)!r}, which this family does not support")
    return [window if kind == "sliding_attention" else None for kind in layer_types]


def _identify(raw: dict[str, Any]) -> tuple[str, type[Llama]]:
    supported = {f"{family.__name__}ForCausalLM".lower(): family for family in FAMILIES.values()}
    names = raw.get("architectures")
    name = str(names[0] if isinstance(names, list) and names else f"{raw.get('model_type')}ForCausalLM")
    if name.lower() not in supported:
        families = ", ".join(family.__name__ for family in FAMILIES.values())
        raise StartupError(f"the architecture {name} is not supported; this release serves {families}")
    # Like transformers, go by model_type where the two disagree.
    family = FAMILIES.get(str(raw.get("model_type")), supported[name.lower()])
    return f"{family.__name__}ForCausalLM", family


def _parse_rotary(keys: Llama, options: ModelConfig) -> Rotary:
    own = keys.rope_scaling or keys.rope_parameters or {}
    scaling = own if options.rope_scaling is None else options.rope_scaling
    theta = own.get("rope_theta") or (keys.rope_parameters or {}).get("rope_theta") or keys.rope_theta or 10000.0
    fields = {
        "original_max_position_embeddings": keys.max_position_embeddings,
        **{name: value for name, value in scaling.items() if value is not None},
        "max_position_embeddings": keys.max_position_embeddings,
        "rope_theta": options.rope_theta or scaling.get("rope_theta") or theta,
        "rope_type": scaling.get("rope_type") or scaling.get("type") or "default",
    }
    source = "config.json" if options.rope_scaling is None else "--rope-scaling"
    if (fields.get("partial_rotary_factor") or keys.partial_rotary_factor or 1) != 1:
        raise StartupError("config.json has a partial_rotary_factor, which this family does not support")
    if "factor" in fields and not scaling.keys() & {"rope_type", "type"}:
        raise StartupError(f"the RoPE scaling of {source} has a factor but no rope_type")
    try:
        rotary: Rotary = msgspec.convert(fields, AnyRotary, strict=False)
    except msgspec.ValidationError as error:
        raise StartupError(
            f"the RoPE scaling of {source} is not a valid default, linear, dynamic, llama3 or yarn one: {error}"
        ) from None
    return rotary
