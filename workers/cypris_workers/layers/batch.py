"""What a step gives a model's `forward`."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from cypris_kernels.attention.work import Work
from cypris_kernels.mamba.state import PagedState, Runs
from cypris_kernels.paged import PagedKV, Tokens


@dataclass(frozen=True)
class Batch:
    token_ids: Tensor  # [tokens] int32
    tokens: Tokens
    work: Work
    caches: dict[int, PagedKV]  # By layer.
    angles: dict[int, Tensor]  # The rotary table, of the layers that have one.
    states: dict[int, PagedState]  # Of the recurrent layers.
    runs: Runs | None  # If there are any.
    taps: tuple[tuple[int, Tensor], ...] = ()  # Layers, each with a place for the residual stream that enters it.
    put_images: Callable[[Tensor], Tensor] | None = None  # Into the embeddings, [tokens, hidden].
    segments: Tensor | None = None  # [tokens] int32: 1 in the second of two texts.
