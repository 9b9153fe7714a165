"""MiniCPM-V 2.5 to 4.5: Idefics2's SigLIP, which takes any proportions, and a resampler that sums up each view."""

from functools import partial
from typing import Annotated, ClassVar, Literal

import torch
from msgspec import Meta, Struct
from torch import Tensor, nn
from transformers.models.idefics2.modeling_idefics2 import Idefics2VisionConfig, Idefics2VisionTransformer

from cypris_workers.checkpoint.json_files import section
from cypris_workers.vision.encoder import PATCHES_AT_ONCE, Arrays, Encoder, Settings, by_few_tiles, layer_bytes
from cypris_workers.vision.wiring import Names

HEAD_SIZE = 128
SIGLIP = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16}
SIGLIP |= {"image_size": 980, "patch_size": 14}


class Slicing(Struct):
    max_slice_nums: Annotated[int, Meta(ge=1, le=256)] = 9
    scale_resolution: Annotated[int, Meta(ge=16, le=4096)] = 448
    use_image_id: bool = False
    slice_mode: Literal[True] = True  # Without it, an image would keep its size, however large.


class Resampler(nn.Module):
    """Learned queries attend to a view's patches, whose keys say where they lie."""

    def __init__(self, queries: int, width: int, hidden: int) -> None:
        super().__init__()
        self.query, self.proj = nn.Parameter(torch.empty(queries, hidden)), nn.Parameter(torch.empty(hidden, hidden))
        self.kv_proj = nn.Identity() if width == hidden else nn.Linear(width, hidden, bias=False)
        self.attn = nn.MultiheadAttention(hidden, hidden // HEAD_SIZE, batch_first=True)
        self.ln_q, self.ln_kv, self.ln_post = (nn.LayerNorm(hidden, eps=1e-6) for _ in range(3))

    def forward(self, patches: Tensor, columns: int) -> Tensor:
        """From [views, patches, width] to [views, queries, hidden]."""
        values = self.ln_kv(self.kv_proj(patches))
        keys = values + _waves(values, columns)
        queries = self.ln_q(self.query).expand(len(values), -1, -1)
        summed: Tensor = self.ln_post(self.attn(queries, keys, values, need_weights=False)[0])
        return summed @ self.proj


class MiniCpmV(Encoder):
    ADJUSTABLE: ClassVar[Names] = ("max_slice_nums", "scale_resolution", "use_image_id")

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        raw, slicing = settings.config, settings.read(Slicing)
        self._config = config = Idefics2VisionConfig(**SIGLIP | section(raw, "vision_config"))
        config.num_hidden_layers -= bool(raw.get("drop_vision_last_layer", True))
        config._attn_implementation = "sdpa"
        self.vpm = Idefics2VisionTransformer(config)
        self.resampler = Resampler(raw.get("query_num", 64), config.hidden_size, settings.hidden)
        self._in_one_row = float(raw["version"]) == 2.5
        self._pads = self._in_one_row and raw.get("batch_vision_input", True)
        self._side = max(slicing.scale_resolution // config.patch_size, 1)  # Of a square view, in patches.
        self.most_features = len(self.resampler.query) * (slicing.max_slice_nums + (slicing.max_slice_nums > 1))

    def forward(self, arrays: Arrays) -> Tensor:
        groups = [arrays[name] for name in ("overview", "slices") if name in arrays]
        longest = max(views[0, 0].numel() for views in groups) // self._config.patch_size**2
        encode = partial(self._encode, longest=longest)
        return torch.cat([by_few_tiles(encode, views, longest) for views in groups]).flatten(0, 1)

    def sample(self, features: int) -> Arrays:
        side, slices = self._side * self._config.patch_size, features // len(self.resampler.query) - 1
        counts = {"overview": 1, "slices": slices}
        return {name: torch.zeros(count, 3, side, side) for name, count in counts.items() if count > 0}

    def scratch_bytes(self, features: int, element: int) -> int:
        """Rounding its sides to whole patches can give a narrow view half as many again as a square one has."""
        config, (queries, hidden), patches = self._config, self.resampler.query.shape, self._side**2 * 3 // 2
        views = max(features // queries, 1)
        at_once = min(views * patches, max(PATCHES_AT_ONCE, patches))
        per_patch = max(layer_bytes(config.hidden_size, config.intermediate_size, element), 6 * hidden * element)
        waves, pixels = 12 * hidden * patches, 3 * config.patch_size**2 * element * views * patches
        return int(at_once * per_patch + waves + pixels)

    def _encode(self, views: Tensor, longest: int) -> Tensor:
        """Version 2.5 gives SigLIP a view's patches as one row, and lets it see the padding up to the `longest`."""
        embeddings = self.vpm.embeddings
        patches = embeddings.patch_embedding(views).permute(0, 2, 3, 1)
        (_, rows, columns, _), patches = patches.shape, patches.flatten(1, 2)
        if self._pads:
            padding = embeddings.patch_embedding.bias.expand(len(views), longest - rows * columns, -1)
            patches = torch.cat([patches, padding], dim=1)
        side = embeddings.num_patches_per_side
        down, across = (1, patches.shape[1]) if self._in_one_row else (rows, columns)
        places = (_spread(down, side)[:, None] * side + _spread(across, side)).flatten()
        patches = patches + embeddings.position_embedding(places.to(views.device, non_blocking=True))
        encoded = self.vpm.post_layernorm(self.vpm.encoder(patches).last_hidden_state)
        return self.resampler.forward(encoded[:, : rows * columns], columns)


def _spread(count: int, side: int) -> Tensor:
    """The learned positions of so many patches along one side.

    A patch often lies exactly between two, and float32's rounding chose in training. transformers now rounds otherwise.
    """
    step = torch.tensor(count).reciprocal().item()
    return torch.bucketize(torch.arange(0, 1 - 1e-6, step)[:count], torch.arange(1 / side, 1, 1 / side), right=True)


def _waves(like: Tensor, columns: int) -> Tensor:
    """[patches, hidden]: the sines and the cosines of each patch's column, then those of its row."""
    _, patches, hidden = like.shape
    index = torch.arange(patches, device=like.device)
    frequencies = 10000 ** -(torch.arange(hidden // 4, device=like.device) / (hidden // 4))
    angles = torch.stack([index % columns, index // columns], dim=1)[..., None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], dim=2).flatten(1).to(like.dtype)
