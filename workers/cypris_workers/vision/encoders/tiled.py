"""Towers that take square tiles of one size, each on its own, through transformers' `get_image_features`."""

from typing import Any, ClassVar

import torch
import transformers
from msgspec import Struct
from torch import Tensor
from transformers.initialization import no_init_weights

from cypris_proto.errors import StartupError
from cypris_workers.checkpoint.bounds import Positive
from cypris_workers.checkpoint.json_files import Json, without_habits
from cypris_workers.vision.encoder import Arrays, Encoder, Settings, by_few_tiles, layer_bytes, tiles_at_once
from cypris_workers.vision.wiring import Names


def config_of(kind: Any, raw: Json) -> Any:
    """`kind` is one of transformers' models."""
    return kind.config_class.from_dict(without_habits(raw))


class Tiled(Encoder):
    MODEL: ClassVar[str]  # Of transformers.
    LANGUAGE_MODEL: ClassVar[str] = "language_model"
    UNUSED: ClassVar[Names] = (r"\.head\.",)  # SigLIP's pooling.

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        kind = getattr(transformers, self.MODEL)
        self.config = config = config_of(kind, settings.config)
        text, vision = config.text_config, config.vision_config
        text.num_hidden_layers, text.vocab_size, text.pad_token_id, vision.vision_use_head = 0, 1, None, False
        with no_init_weights():
            self.model = kind(config)
        delattr(self.model, self.LANGUAGE_MODEL)
        self.side = self.tile_side(settings)
        self.patches = (self.side // _side(vision.patch_size)) ** 2
        self.most_features = self.most_tiles(settings) * self.tile_features

    @property
    def tile_features(self) -> int:
        return self.patches

    def tile_side(self, settings: Settings) -> int:
        return _side(self.config.vision_config.image_size)

    def most_tiles(self, settings: Settings) -> int:
        return 1

    def kept_layers(self) -> int:
        """Those whose states transformers holds until the last has run."""
        return 0 if getattr(self.config, "vision_feature_layer", -1) == -1 else self.all_layers

    @property
    def all_layers(self) -> int:
        return int(self.config.vision_config.num_hidden_layers) + 1

    def forward(self, arrays: Arrays) -> Tensor:
        return by_few_tiles(self.encode_tiles, arrays["pixel_values"].flatten(0, -4), self.patches)

    def encode_tiles(self, tiles: Tensor) -> Tensor:
        features = self.model.get_image_features(tiles, return_dict=True).pooler_output
        return features.flatten(0, -2) if isinstance(features, Tensor) else torch.cat(list(features)).flatten(0, -2)

    def sample(self, features: int) -> Arrays:
        return {"pixel_values": torch.zeros(max(1, features // self.tile_features), 3, self.side, self.side)}

    def scratch_bytes(self, features: int, element: int) -> int:
        return self.tile_bytes(element) * min(tiles_at_once(self.patches), max(1, features // self.tile_features))

    def tile_bytes(self, element: int) -> int:
        vision, hidden = self.config.vision_config, self.config.text_config.hidden_size
        patch = layer_bytes(vision.hidden_size, vision.intermediate_size, element)
        patch += self.kept_layers() * vision.hidden_size * element
        return int((self.patches + 1) * patch + element * (3 * self.side**2 + 3 * self.tile_features * hidden))


class Edge(Struct):
    longest_edge: Positive


class Splitting(Struct):
    do_image_splitting: bool = True
    size: Edge | None = None
    max_image_size: Edge | None = None


class Idefics3(Tiled):
    MODEL: ClassVar[str] = "Idefics3Model"
    LANGUAGE_MODEL: ClassVar[str] = "text_model"
    ADJUSTABLE: ClassVar[Names] = Splitting.__struct_fields__

    @property
    def tile_features(self) -> int:
        return int(self.patches // self.config.scale_factor**2)

    def tile_side(self, settings: Settings) -> int:
        tile = settings.read(Splitting).max_image_size
        return tile.longest_edge if tile else 364

    def most_tiles(self, settings: Settings) -> int:
        keys = settings.read(Splitting)
        edge = keys.size.longest_edge if keys.size else 4 * 364
        across = -(-(edge + edge % 2) // self.side)
        return across**2 + 1 if keys.do_image_splitting and across > 1 else 1

    def encode_tiles(self, tiles: Tensor) -> Tensor:
        """`get_image_features` would wait for the device to find padding, which one image's tiles never have."""
        features: Tensor = self.model.connector(self.model.vision_model(pixel_values=tiles).last_hidden_state)
        return features.flatten(0, 1)


class SmolVlm(Idefics3):
    MODEL: ClassVar[str] = "SmolVLMModel"


class PaliGemma(Tiled):
    MODEL: ClassVar[str] = "PaliGemmaModel"


class Gemma3(Tiled):
    MODEL: ClassVar[str] = "Gemma3Model"
    ADJUSTABLE: ClassVar[Names] = ("do_pan_and_scan",)

    @classmethod
    def adjust(cls, image_processor: Json, changes: Json) -> Json:
        """transformers' processor goes by its arguments, and turns it off whatever the file says."""
        if changes.get("do_pan_and_scan"):
            raise StartupError("--mm-processor-kwargs has do_pan_and_scan, which is not supported")
        return image_processor | changes | {"do_pan_and_scan": False}

    @property
    def tile_features(self) -> int:
        return int(self.config.mm_tokens_per_image)


class Cropping(Struct):
    crop_to_patches: bool = True
    min_patches: Positive = 1
    max_patches: Positive = 12


class InternVl(Tiled):
    MODEL: ClassVar[str] = "InternVLModel"
    ADJUSTABLE: ClassVar[Names] = Cropping.__struct_fields__

    @classmethod
    def adjust(cls, image_processor: Json, changes: Json) -> Json:
        """transformers' processor goes by its arguments, and crops whatever the file says."""
        return image_processor | {"crop_to_patches": True} | changes

    @property
    def tile_features(self) -> int:
        return round(self.patches * float(self.config.downsample_ratio) ** 2)

    def most_tiles(self, settings: Settings) -> int:
        """Several tiles come with a thumbnail."""
        keys = settings.read(Cropping)
        return keys.max_patches + (keys.max_patches > 1) if keys.crop_to_patches else 1


class Blip2(Tiled):
    MODEL: ClassVar[str] = "Blip2ForConditionalGeneration"
    EXACT: ClassVar[Names] = ("query_tokens", "qformer")  # They overflow float16.

    @property
    def tile_features(self) -> int:
        return int(self.config.num_query_tokens)


def _side(size: int | list[int]) -> int:
    return size if isinstance(size, int) else max(size)
