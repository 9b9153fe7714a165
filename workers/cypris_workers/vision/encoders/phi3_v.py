"""Phi-3-V: CLIP sees each crop and the whole, and each square of four patches becomes one feature."""

import math
from typing import Annotated, ClassVar, Literal

import msgspec
import torch
from msgspec import Meta, Struct
from torch import Tensor, nn
from torch.nn.functional import interpolate
from transformers.models.clip.modeling_clip import CLIPVisionConfig, CLIPVisionModel

from cypris_workers.checkpoint.json_files import section
from cypris_workers.vision.encoder import Arrays, Encoder, Settings, by_few_tiles, layer_bytes, tiles_at_once
from cypris_workers.vision.wiring import Names

CROP, PATCH = 336, 14  # In pixels.
PATCHES, SIDE = (CROP // PATCH) ** 2, CROP // PATCH // 2  # A crop's patches, and its features along a side.
OVERVIEW_FEATURES = 1 + SIDE * (SIDE + 1)  # With the separator before it.
# Published configs only name the tower. Converted ones may spell it out in a vision_config.
CLIP_LARGE = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "num_attention_heads": 16}


class Cropping(Struct):
    num_crops: Annotated[int, Meta(ge=1, le=256)] = 1


class Layout(Struct):
    """The `embd_layer` and `img_processor` of config.json. No published model has other values."""

    name: Literal["clip_vision_model"]
    projection_cls: Literal["mlp"]
    hd_transform_order: Literal["sub_glb"]
    use_hd_transform: Literal[True]
    type_feature: Literal["patch"] = "patch"
    layer_idx: int = -2  # Among the embeddings and the layers' outputs.


class CropEmbedding(nn.Module):
    def __init__(self, config: CLIPVisionConfig, last_layer: int, hidden: int) -> None:
        super().__init__()
        self.img_processor, self._last_layer, merged = CLIPVisionModel(config), last_layer, 4 * config.hidden_size
        self.sub_GN = nn.Parameter(torch.empty(1, 1, 1, merged))  # It ends each row.
        self.glb_GN = nn.Parameter(torch.empty(1, 1, merged))  # It separates the crops from the whole.
        self.img_projection = nn.Sequential(nn.Linear(merged, hidden), nn.GELU(), nn.Linear(hidden, hidden))

    def forward(self, canvas: Tensor) -> Tensor:
        """`canvas` is [3, height, width], in whole crops."""
        whole = interpolate(canvas[None].float(), (CROP, CROP), mode="bicubic").to(canvas.dtype)
        crops = canvas.unfold(1, CROP, CROP).unfold(2, CROP, CROP).movedim(0, 2)  # [down, across, 3, CROP, CROP]
        encoded = by_few_tiles(self._encode, torch.cat([crops.flatten(0, 1), whole]), PATCHES)
        merged = [self._in_rows(encoded[:-1], len(crops)), self.glb_GN[0], self._in_rows(encoded[-1:], 1)]
        features: Tensor = self.img_projection(torch.cat(merged))
        return features

    def _encode(self, crops: Tensor) -> Tensor:
        clip = self.img_processor
        patches: Tensor = clip.pre_layrnorm(clip.embeddings(crops))
        for layer in clip.encoder.layers[: self._last_layer]:
            patches = layer(patches, None)
        return patches[:, 1:]

    def _in_rows(self, crops: Tensor, down: int) -> Tensor:
        """From [crops, patches, width] to [features, 4 * width], in rows that run across all crops."""
        squares = crops.reshape(down, len(crops) // down, SIDE, 2, SIDE, 2, -1).permute(0, 2, 1, 4, 3, 5, 6)
        rows = squares.reshape(down * SIDE, -1, self.sub_GN.shape[-1])
        return torch.cat([rows, self.sub_GN[0].expand(len(rows), 1, -1)], dim=1).flatten(0, 1)


class Phi3V(Encoder):
    ADJUSTABLE: ClassVar[Names] = Cropping.__struct_fields__
    UNUSED: ClassVar[Names] = (r"\.wte\.",)  # A second name for the language model's embedding.

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        raw, self._most_crops = settings.config, settings.read(Cropping).num_crops
        layout = msgspec.convert(section(raw, "embd_layer") | section(raw, "img_processor"), Layout)
        sizes = {key: section(raw, "vision_config").get(key, size) for key, size in CLIP_LARGE.items()}
        self._config = config = CLIPVisionConfig(**sizes, image_size=CROP, patch_size=PATCH)
        config._attn_implementation = "sdpa"
        last_layer = range(config.num_hidden_layers + 1)[layout.layer_idx]
        self.vision_embed_tokens = CropEmbedding(config, last_layer, settings.hidden)
        self.most_features = self._most_crops * SIDE * (SIDE + 1) + OVERVIEW_FEATURES  # One column has the most rows.

    def forward(self, arrays: Arrays) -> Tensor:
        return self.vision_embed_tokens.forward(arrays["canvas"])

    def sample(self, features: int) -> Arrays:
        return {"canvas": torch.zeros(3, self._crops_within(features) * CROP, CROP)}

    def scratch_bytes(self, features: int, element: int) -> int:
        """Besides a batch in CLIP: the pixels as float32 and as crops, and CLIP's results as they are rearranged."""
        width, crops = self._config.hidden_size, self._crops_within(features) + 1
        at_once = min(crops, tiles_at_once(PATCHES)) * (PATCHES + 1)
        held = crops * (3 * CROP**2 * (4 + 2 * element) + 4 * PATCHES * width * element)
        return int(at_once * layer_bytes(width, self._config.intermediate_size, element) + held)

    def _crops_within(self, features: int) -> int:
        return min(max(math.ceil((features - OVERVIEW_FEATURES) / SIDE**2), 1), self._most_crops)
