"""MiniCPM-V 2.5 to 4.5: a view of the whole image and a grid of slices, each in its own proportions."""

import functools
import math

import msgspec
import numpy as np
from PIL.Image import Image as Picture
from PIL.Image import Resampling

from cypris.images.processors.base import Cut, Pieces, Processed, Processor
from cypris.images.processors.pixels import Channels, normalized

Size = tuple[int, int]  # Across, then down.


class Slicing(msgspec.Struct):
    """The keys of preprocessor_config.json."""

    max_slice_nums: int = 9
    scale_resolution: int = 448  # A view has about the area of a square with this side.
    patch_size: int = 14
    use_image_id: bool = False
    norm_mean: Channels = (0.5, 0.5, 0.5)
    norm_std: Channels = (0.5, 0.5, 0.5)

    def grid(self, width: int, height: int) -> Size | None:
        """Of those with about as many slices as the area fills, the nearest to the image's proportions."""
        filled = min(math.ceil(width * height / self.scale_resolution**2), self.max_slice_nums)
        if filled == 1:
            return None
        counts = range(max(filled - 1, 2), min(filled + 1, self.max_slice_nums) + 1)
        grids = [(across, count // across) for count in counts for across in range(1, count + 1) if not count % across]
        return min(grids, key=lambda grid: abs(math.log(width / height) - math.log(grid[0] / grid[1])))

    def view(self, width: int, height: int) -> Size:
        ratio = width / height
        down = int(self.scale_resolution / math.sqrt(ratio))
        across, patch = int(down * ratio), self.patch_size
        return _share(across, patch) * patch, _share(down, patch) * patch


class MiniCpmV(Processor):
    placeholder, feature_token = "(<image>./</image>)", "<unk>"
    beside = "\n"
    controls = ("<image>", "</image>", "<slice>", "</slice>", "<image_id>", "</image_id>")

    def cut(self, picture: Picture) -> Cut:
        slicing, run = self._slicing, self.interface.config.get("query_num", 64)
        arrays = {"overview": self._pixels(picture, slicing.view(*picture.size))[None]}
        overview: Pieces = ["<image>", run, "</image>"]
        if not (grid := slicing.grid(*picture.size)):
            return Cut(arrays, overview)
        across, down = grid
        width, height = slicing.view(_share(picture.width, across), _share(picture.height, down))
        sliced = self._pixels(picture, (across * width, down * height)).reshape(3, down, height, across, width)
        arrays["slices"] = sliced.transpose(1, 3, 0, 2, 4).reshape(-1, 3, height, width)
        is_first_version = float(self.interface.config["version"]) == 2.5
        one: Pieces = overview if is_first_version else ["<slice>", run, "</slice>"]
        rows = ([*one * across, "\n"] * down)[:-1]
        return Cut(arrays, [*overview, "<slice>", *rows, "</slice>"] if is_first_version else overview + rows)

    def pieces(self, processed: Processed, index: int) -> Pieces:
        return [f"<image_id>{index}</image_id>", *processed.pieces] if self._slicing.use_image_id else processed.pieces

    def _pixels(self, picture: Picture, size: Size) -> np.ndarray:
        return normalized(picture.resize(size, Resampling.BICUBIC), self._slicing.norm_mean, self._slicing.norm_std)

    @functools.cached_property
    def _slicing(self) -> Slicing:
        return msgspec.convert(self.interface.image_processor, Slicing, strict=False)


def _share(length: int, parts: int) -> int:
    return max(round(length / parts), 1)
