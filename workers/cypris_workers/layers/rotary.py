"""Rotary position embeddings and the ways in which models stretch them."""

import math
from typing import Annotated

import torch
from msgspec import Meta, Struct
from torch import Tensor

Factor = Annotated[float, Meta(gt=0)]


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


AnyRotary = Rotary | LinearRotary | DynamicRotary | Llama3Rotary | YarnRotary | DividedRotary


def _geometric(base: float, head_size: int) -> Tensor:
    return torch.pow(base, torch.arange(0, head_size, 2, dtype=torch.float32) / head_size).reciprocal()
