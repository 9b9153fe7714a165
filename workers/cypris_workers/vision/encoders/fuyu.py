"""Fuyu has no tower to speak of: one linear layer turns each patch into a token's embedding."""

from typing import ClassVar

import torch
from msgspec import Struct
from torch import Tensor, nn

from cypris_workers.checkpoint.bounds import Positive
from cypris_workers.vision.encoder import Arrays, Encoder, Settings
from cypris_workers.vision.wiring import Names


class Box(Struct, frozen=True):
    height: Positive
    width: Positive


class Canvas(Struct):
    size: Box = Box(1080, 1920)


class Fuyu(Encoder):
    ADJUSTABLE: ClassVar[Names] = Canvas.__struct_fields__

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        patch, size = settings.config.get("patch_size", 30), settings.read(Canvas).size
        self.vision_embed_tokens = nn.Linear(3 * patch**2, settings.hidden)
        self.most_features = -(-size.height // patch) * -(-size.width // patch)

    def forward(self, arrays: Arrays) -> Tensor:
        return self.vision_embed_tokens.forward(arrays["image_patches"])

    def sample(self, features: int) -> Arrays:
        return {"image_patches": torch.zeros(features, self.vision_embed_tokens.in_features)}

    def scratch_bytes(self, features: int, element: int) -> int:
        return 0
