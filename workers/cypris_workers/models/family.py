"""What the loader asks of a family of models."""

from typing import Protocol

from cypris_proto.config import ModelConfig
from cypris_workers.checkpoint.base import Naming
from cypris_workers.models.config import DecoderConfig
from cypris_workers.models.model import Model


class Family(Naming, Protocol):
    def decoder(self, options: ModelConfig) -> DecoderConfig: ...

    def build(self, config: DecoderConfig, held: range) -> Model:
        """These layers, whole and on the meta device."""

    def ignores(self, name: str) -> bool:
        """Whether a tensor of the checkpoint, which fills nothing, is known to be of no use."""
