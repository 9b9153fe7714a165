"""What the loader asks of a checkpoint, whatever its files."""

from collections.abc import Mapping
from typing import Any, Protocol

from cypris_proto.config import ModelConfig
from cypris_proto.description import TextInterface
from cypris_workers.checkpoint.stored import Stored
from cypris_workers.formats.quantized import Quantized

Shapes = Mapping[str, tuple[int, ...]]
Weights = dict[str, Stored | Quantized]


class Checkpoint(Protocol):
    @property
    def config(self) -> dict[str, Any]:
        """The contents of a config.json."""

    def weights(self, shapes: Shapes) -> Weights:
        """Every tensor, by its Hugging Face name. A quantized matrix stands under "<layer>.weight".

        `shapes` are those that the model expects, with a head's even if it is tied. The loader checks the result.
        """

    def text(self, options: ModelConfig, vocab_size: int) -> TextInterface: ...
