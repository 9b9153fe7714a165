"""What the loader asks of a checkpoint, whatever its files."""

from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, Protocol

from cypris_proto.config import ModelConfig
from cypris_proto.description import TextInterface
from cypris_workers.checkpoint.sources import Source
from cypris_workers.checkpoint.stored import Stored
from cypris_workers.formats.quantized import Quantized

Shapes = Mapping[str, tuple[int, ...]]
Weights = dict[str, Stored | Quantized]


class LastWeights:
    """In a plan every rank asks for the weights, and for the same."""

    def __init__(self) -> None:
        self._shapes: Shapes = {}
        self._weights: Weights = {}

    def get(self, shapes: Shapes, find: Callable[[], Weights]) -> Weights:
        if shapes != self._shapes:
            self._shapes, self._weights = shapes, find()
        return dict(self._weights)


class Naming(Protocol):
    def source(self, name: str, shape: tuple[int, ...], stored: Collection[str]) -> Source:
        """Where a Hugging Face checkpoint has the model's tensor. `stored` are its names, if they are known."""


class Checkpoint(Protocol):
    @property
    def config(self) -> dict[str, Any]:
        """The contents of a config.json."""

    @property
    def folder(self) -> Path | None:
        """Where its small files are, if it has any."""

    def sources(self, shapes: Shapes, naming: Naming) -> dict[str, Source]:
        """For each of the model's tensors, with a head even if it is tied."""

    def weights(self, shapes: Shapes, projections: Collection[str]) -> Weights:
        """Every tensor. A quantized matrix stands under "<layer>.weight". A quantized stack is one matrix, with the
        rows of all its experts in turn, of which it can read any slice.

        `shapes` are those of the sources. The loader checks the result. `projections` are the matrices of the layers.
        """

    def text(self, options: ModelConfig, vocab_size: int) -> TextInterface: ...
