"""LLaVA, which sees one tile, and LLaVA-NeXT, which adds a grid of them with a mark after each row of patches."""

from typing import ClassVar

import torch
from torch import Tensor

from cypris_workers.vision.encoder import Arrays, Settings
from cypris_workers.vision.encoders.tiled import Tiled


class Llava(Tiled):
    MODEL: ClassVar[str] = "LlavaModel"

    @property
    def tile_features(self) -> int:
        has_class_token = self.config.vision_config.model_type == "clip_vision_model"
        return int(self.patches + has_class_token - (self.config.vision_feature_select_strategy == "default"))


class LlavaNext(Llava):
    MODEL: ClassVar[str] = "LlavaNextModel"

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._largest = max(self.config.image_grid_pinpoints, key=self._features_of)
        self.most_features = self._features_of(self._largest)

    def forward(self, arrays: Arrays) -> Tensor:
        output = self.model.get_image_features(arrays["pixel_values"], arrays["image_sizes"].cpu(), return_dict=True)
        features: Tensor = output.pooler_output[0]
        return features

    def sample(self, features: int) -> Arrays:
        pixels = torch.zeros(1, self._tiles_of(self._largest), 3, self.side, self.side)
        return {"pixel_values": pixels, "image_sizes": torch.tensor([self._largest])}

    def scratch_bytes(self, features: int, element: int) -> int:
        """All tiles run at once, also those that are then cut off as padding."""
        return self.tile_bytes(element) * max(map(self._tiles_of, self.config.image_grid_pinpoints))

    def _tiles_of(self, size: list[int]) -> int:
        return 1 + (size[0] // self.side) * (size[1] // self.side)

    def _features_of(self, size: list[int]) -> int:
        return int(self._tiles_of(size) * self.tile_features + size[0] // self.config.vision_config.patch_size)
