"""Rotary position embeddings and the ways in which models stretch them."""

import math
from typing import Annotated, Any

import msgspec
import torch
from msgspec import Meta, Struct
from torch import Tensor

from cypris_proto.config import ModelConfig
from cypris_proto.errors import StartupError
from cypris_workers.checkpoint.bounds import Factor


class Rotary(Struct, frozen=True, kw_only=True, tag_field="rope_type", tag="default"):
    """Field names are those of config.json. Frequencies are float32, as in training."""

    rope_theta: Factor
    max_position_embeddings: int

    @property
    def default_length(self) -> int:
        return self.max_position_embeddings

    @property
    def longest_length(self) -> int:
        return self.default_length

    def table(self, head_size: int, length: int, device: torch.device) -> Tensor:
        """[length, head size] float32: the cosines of each position's angles, then the sines."""
        frequencies = self.frequencies(head_size, length).to(device)
        angles = torch.arange(length, dtype=torch.float32, device=device)[:, None] * frequencies
        return torch.cat([angles.cos(), angles.sin()], dim=1) * self.amplitude()

    def frequencies(self, head_size: int, length: int) -> Tensor:
        return _geometric(self.rope_theta, head_size)

    def amplitude(self) -> float:
        return 1.0

    def lists(self) -> list[tuple[float, ...]]:
        """The settings that have a number for each frequency."""
        return []

    def stretched(self, length: int) -> "YarnRotary":
        """By the least factor that reaches the length, since stretching costs short texts some quality."""
        trained = self.max_position_embeddings
        return YarnRotary(
            rope_theta=self.rope_theta,
            max_position_embeddings=length,
            original_max_position_embeddings=trained,
            factor=length / trained,
        )


class LinearRotary(Rotary, frozen=True, kw_only=True, tag="linear"):
    factor: Factor

    @property
    def default_length(self) -> int:
        return int(self.max_position_embeddings * self.factor)

    def frequencies(self, head_size: int, length: int) -> Tensor:
        return _geometric(self.rope_theta, head_size) / self.factor


class DynamicRotary(Rotary, frozen=True, kw_only=True, tag="dynamic"):
    """The base grows with the sequence's length. Cached keys cannot follow, so it is set by the served length."""

    factor: Factor

    @property
    def longest_length(self) -> int:
        return int(self.max_position_embeddings * self.factor)

    def frequencies(self, head_size: int, length: int) -> Tensor:
        stretch = self.factor * max(1.0, length / self.max_position_embeddings) - (self.factor - 1)
        return _geometric(self.rope_theta * stretch ** (head_size / (head_size - 2)), head_size)


class Llama3Rotary(Rotary, frozen=True, kw_only=True, tag="llama3"):
    factor: Factor
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int

    def frequencies(self, head_size: int, length: int) -> Tensor:
        base = _geometric(self.rope_theta, head_size)
        turns = base * self.original_max_position_embeddings / (2 * math.pi)
        kept = (turns - self.low_freq_factor) / max(self.high_freq_factor - self.low_freq_factor, 1e-6)
        return torch.lerp(base / self.factor, base, kept.clamp(0, 1))


class YarnRotary(Rotary, frozen=True, kw_only=True, tag="yarn"):
    factor: Factor
    original_max_position_embeddings: int
    attention_factor: float | None = None
    beta_fast: Factor = 32
    beta_slow: Factor = 1
    mscale: float = 0
    mscale_all_dim: float = 0
    truncate: bool = True

    @property
    def default_length(self) -> int:
        return max(self.max_position_embeddings, int(self.original_max_position_embeddings * self.factor))

    def frequencies(self, head_size: int, length: int) -> Tensor:
        def pair_that_turns(times: float) -> float:
            wavelength = self.original_max_position_embeddings / times
            return head_size / 2 * math.log(wavelength / (2 * math.pi), self.rope_theta)

        first, last = pair_that_turns(self.beta_fast), pair_that_turns(self.beta_slow)
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, head_size - 1)
        base = _geometric(self.rope_theta, head_size)
        stretched = (torch.arange(len(base)) - first) / ((last - first) or 1e-3)
        return torch.lerp(base, base / self.factor, stretched.clamp(0, 1))

    def amplitude(self) -> float:
        if self.attention_factor is not None:
            return self.attention_factor
        growth = 0.1 * math.log(max(self.factor, 1))
        if self.mscale and self.mscale_all_dim:
            return (1 + growth * self.mscale) / (1 + growth * self.mscale_all_dim)
        return 1 + growth


class DividedRotary(Rotary, frozen=True, kw_only=True, tag="divided"):
    """GGUF states Llama 3's scaling as its outcome."""

    divisors: tuple[Factor, ...]  # One for each frequency.

    def frequencies(self, head_size: int, length: int) -> Tensor:
        return _geometric(self.rope_theta, head_size) / torch.tensor(self.divisors)

    def lists(self) -> list[tuple[float, ...]]:
        return [self.divisors]


class LongRotary(Rotary, frozen=True, kw_only=True, tag="longrope"):
    """Long sequences have divisors of their own. Cached keys cannot change over, so the served length decides."""

    short_factor: tuple[Factor, ...]
    long_factor: tuple[Factor, ...]
    original_max_position_embeddings: Annotated[int, Meta(ge=2)]
    factor: Factor | None = None
    attention_factor: float | None = None

    def frequencies(self, head_size: int, length: int) -> Tensor:
        divisors = self.long_factor if length > self.original_max_position_embeddings else self.short_factor
        return _geometric(self.rope_theta, head_size) / torch.tensor(divisors)

    def amplitude(self) -> float:
        trained = self.original_max_position_embeddings
        factor = max(1, self.factor or self.max_position_embeddings / trained)
        return self.attention_factor or math.sqrt(1 + math.log(factor, trained))

    def lists(self) -> list[tuple[float, ...]]:
        return [self.short_factor, self.long_factor]


AnyRotary = Rotary | LinearRotary | DynamicRotary | Llama3Rotary | YarnRotary | DividedRotary | LongRotary


def no_rotary(length: int, options: ModelConfig) -> Rotary:
    """For a model in which no lane turns. Only its lengths count."""
    if options.rope_scaling is not None or options.rope_theta:
        raise StartupError("this model has no RoPE, so --rope-scaling and --rope-theta cannot apply")
    return Rotary(rope_theta=1, max_position_embeddings=length)


def parse_rotary(own: dict[str, Any], trained_length: int, size: int, options: ModelConfig) -> Rotary:
    """`own` is the model's `rope_parameters`, with their base. `size` lanes of a head turn."""
    scaling = own if options.rope_scaling is None else options.rope_scaling
    fields = {
        "original_max_position_embeddings": trained_length,
        **{name: value for name, value in scaling.items() if value is not None},
        "max_position_embeddings": trained_length,
        "rope_theta": options.rope_theta or scaling.get("rope_theta") or own["rope_theta"],
        "rope_type": scaling.get("rope_type") or scaling.get("type") or "default",
    }
    source = "config.json" if options.rope_scaling is None else "--rope-scaling"
    if "factor" in fields and not scaling.keys() & {"rope_type", "type"}:
        raise StartupError(f"the RoPE scaling of {source} has a factor but no rope_type")
    try:
        rotary: Rotary = msgspec.convert(fields, AnyRotary, strict=False)
    except msgspec.ValidationError as error:
        kinds = "default, linear, dynamic, llama3, yarn or longrope"
        raise StartupError(f"the RoPE scaling of {source} is not a valid {kinds} one: {error}") from None
    for divisors in rotary.lists():
        if len(divisors) != size // 2:
            raise StartupError(f"RoPE has {len(divisors)} divisors, but the head size implies {size // 2}")
    if not _is_computable(rotary):
        raise StartupError(f"the RoPE scaling of {source} has a factor, a base or a length that gives no frequencies")
    return rotary


def _is_computable(rotary: Rotary) -> bool:
    """The tables are made only once the weights have their memory, so a small one is tried at once."""
    size = 2 * len(rotary.lists()[0]) if rotary.lists() else 4
    try:
        rotary.frequencies(size, min(rotary.default_length, rotary.longest_length))
    except (ArithmeticError, ValueError):
        return False
    return True


def _geometric(base: float, head_size: int) -> Tensor:
    return torch.pow(base, torch.arange(0, head_size, 2, dtype=torch.float32) / head_size).reciprocal()
