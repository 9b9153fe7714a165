"""Qwen2-VL and Qwen2.5-VL: one sequence of patches for an image of any size, with windows in most layers of the latter.

The layers are transformers', but not the loop over them. That would attend to each window with a launch of its own,
and hold the MLP's activations for all patches at once.
"""

import math
import re
from itertools import accumulate
from typing import Any, ClassVar

import numpy as np
import torch
import transformers
from msgspec import Struct
from torch import Tensor, nn
from torch.nn.functional import linear, pad, rms_norm, scaled_dot_product_attention
from transformers.initialization import no_init_weights

from cypris_workers.checkpoint.bounds import Positive
from cypris_workers.checkpoint.json_files import Json, section
from cypris_workers.checkpoint.sources import Source, changed
from cypris_workers.vision.encoder import PATCHES_AT_ONCE, Arrays, Encoder, Settings, layer_bytes
from cypris_workers.vision.encoders.tiled import config_of
from cypris_workers.vision.wiring import Names

Groups = list[tuple[int, int]]  # Runs of equal windows: how many, and the patches of each.

EDGES = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}
ALIGNED_LANES = 8
NEURONS = re.compile(r"(gate|up)_proj\.\w+|down_proj\.weight")  # The tensors that have an axis of them.
WIDEST_RATIO = 200  # The processor refuses narrower images.


class Area(Struct):
    min_pixels: Positive
    max_pixels: Positive


class Qwen2Vl(Encoder):
    MODEL: ClassVar[str] = "qwen2_vl.modeling_qwen2_vl.Qwen2VisionTransformerPretrainedModel"
    ADJUSTABLE: ClassVar[Names] = ("size", *EDGES)

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        kind: Any = transformers.models
        for name in self.MODEL.split("."):
            kind = getattr(kind, name)
        own = section(settings.config, "vision_config") | {"model_type": kind.config_class.model_type}
        self.config = config = self.widened(config_of(kind, own))
        with no_init_weights():
            self.visual = kind(config)
        self._merge, self._heads = config.spatial_merge_size, config.num_heads
        self._width = self.visual.patch_embed.embed_dim
        self._mlp_width = max(max(weight.shape) for weight in self.visual.blocks[0].mlp.parameters())
        lanes = self._width // self._heads // 2
        self.frequencies = nn.Buffer(config.rope_parameters["rope_theta"] ** -(torch.arange(0, lanes, 2) / lanes))
        area, cell = settings.read(Area), (config.patch_size * self._merge) ** 2
        # Growing an image rounds its sides up, and shrinking one leaves it at least a cell high.
        least, most = area.min_pixels / cell, area.max_pixels / cell
        grown = (math.sqrt(least * WIDEST_RATIO) + 1) * (math.sqrt(least / WIDEST_RATIO) + 1)
        self.most_features = int(max(most, grown, math.sqrt(most * WIDEST_RATIO)))

    @classmethod
    def adjust(cls, image_processor: Json, changes: Json) -> Json:
        """The limits on an image's area have three spellings. The result has the two that transformers reads."""
        area = {"min_pixels": 56**2, "max_pixels": 1280 * 28**2}
        for keys in (image_processor, changes):
            size = keys["size"] if isinstance(keys.get("size"), dict) else {}
            area = {key: keys.get(key) or size.get(edge) or size.get(key) or area[key] for key, edge in EDGES.items()}
        return image_processor | changes | area | {"size": {edge: area[key] for key, edge in EDGES.items()}}

    def widened(self, config: Any) -> Any:
        return config

    def window(self) -> int:
        """Its side, in cells. A cell is the square of patches that becomes one feature."""
        return 2**20

    def has_windows(self, layer: int) -> bool:
        return False

    def normalize(self, norm: Any, x: Tensor) -> Tensor:
        out: Tensor = norm(x)
        return out

    def forward(self, arrays: Arrays) -> Tensor:
        pixels, (_, height, width) = arrays["pixel_values"], arrays["image_grid_thw"][0].tolist()
        order, places, windows = _arrange(height // self._merge, width // self._merge, self._merge, self.window())
        cells = torch.from_numpy(order).to(pixels.device)
        angles = (torch.from_numpy(places).to(pixels.device)[..., None] * self.frequencies).flatten(1)
        # [patches, query or key, head, half, lane]
        cos, sin = angles.cos()[:, None, None, None], torch.stack([-angles.sin(), angles.sin()], 1)[:, None, None]
        x = linear(pixels, self.visual.patch_embed.proj.weight.flatten(1))
        x = x.view(len(cells), -1)[cells].view_as(x)
        qkv = x.new_empty(len(x), 3, self._heads, self._width // self._heads)
        parts = [slice(first, first + PATCHES_AT_ONCE) for first in range(0, len(x), PATCHES_AT_ONCE)]
        for layer, block in enumerate(self.visual.blocks):
            for part in parts:
                projection, turned = block.attn.qkv, qkv[part, :2].unflatten(-1, (2, -1))
                normed = self.normalize(block.norm1, x[part])
                torch.addmm(projection.bias, normed, projection.weight.T, out=qkv[part].flatten(1))
                torch.addcmul(turned * cos[part], turned.flip(-2), sin[part], out=turned)
            _attend(qkv, windows if self.has_windows(layer) else [(1, len(x))])
            for part in parts:
                stream = x[part].add_(block.attn.proj(qkv[part, 0].flatten(1)))
                stream.add_(block.mlp(self.normalize(block.norm2, stream)))
        del qkv
        merged = torch.cat([self.visual.merger(some) for some in x.split(self._merge**2 * (PATCHES_AT_ONCE // 4))])
        return torch.empty_like(merged).index_copy_(0, cells, merged)

    def sample(self, features: int) -> Arrays:
        rows = math.isqrt(features)
        height, width = self._merge * rows, self._merge * (features // rows)
        pixels = torch.zeros(height * width, self.visual.patch_embed.proj.weight[0].numel())
        return {"pixel_values": pixels, "image_grid_thw": torch.tensor([[1, height, width]])}

    def scratch_bytes(self, features: int, element: int) -> int:
        """For all patches: the stream, q, k and v, attention's result, and the angles."""
        patches, head = features * self._merge**2, self._width // self._heads
        passing = layer_bytes(self._width, self._mlp_width, element) + 8 * self._width
        return int(patches * (6 * self._width * element + 16 * head) + min(patches, PATCHES_AT_ONCE) * passing)


class Qwen25Vl(Qwen2Vl):
    MODEL: ClassVar[str] = "qwen2_5_vl.modeling_qwen2_5_vl.Qwen2_5_VisionTransformerPretrainedModel"
    OVERFLOWS_FLOAT16: ClassVar[bool] = True

    def widened(self, config: Any) -> Any:
        """The published MLPs have 3420 neurons. cuBLAS's fast kernels need aligned rows, so idle neurons follow."""
        self._stored_neurons = config.intermediate_size
        config.intermediate_size += -config.intermediate_size % ALIGNED_LANES
        return config

    def source(self, key: str, shape: tuple[int, ...]) -> Source:
        if not (match := NEURONS.search(key)):
            return Source(key, shape)
        axis, idle = int(match[0] == "down_proj.weight"), self.config.intermediate_size - self._stored_neurons
        stored = (*shape[:axis], self._stored_neurons, *shape[axis + 1 :])
        return changed(key, stored, shape, lambda tensor: pad(tensor.movedim(axis, -1), (0, idle)).movedim(-1, axis))

    def window(self) -> int:
        return int(self.config.window_size // self._merge // self.config.patch_size)

    def has_windows(self, layer: int) -> bool:
        return layer not in self.config.fullatt_block_indexes

    def normalize(self, norm: Any, x: Tensor) -> Tensor:
        return rms_norm(x, norm.weight.shape, norm.weight, norm.variance_epsilon)


def _arrange(rows: int, columns: int, merge: int, window: int) -> tuple[Any, Any, Groups]:
    """The cells by window, and the windows by size, of which there are at most four. Then the patches' places."""
    row, column = np.divmod(np.arange(rows * columns), columns)
    windows = row // window * columns + column // window
    sizes = np.bincount(windows)[windows]
    order = np.lexsort((windows, sizes))
    within = np.stack(np.divmod(np.arange(merge**2), merge), axis=1)
    places = merge * np.stack([row[order], column[order]], axis=1)[:, None] + within
    groups = zip(*np.unique(sizes, return_counts=True), strict=True)
    return order, places.reshape(-1, 2), [(int(cells // size), int(size) * merge**2) for size, cells in groups]


def _attend(qkv: Tensor, groups: Groups) -> None:
    """`qkv` is [patches, 3, heads, lanes]. The results replace the queries."""
    lengths = [count * size for count, size in groups]
    for (count, size), end in zip(groups, accumulate(lengths), strict=True):
        queries, keys, values = qkv[end - count * size : end].unflatten(0, (count, size)).permute(2, 0, 3, 1, 4)
        queries.copy_(scaled_dot_product_attention(queries, keys, values))
