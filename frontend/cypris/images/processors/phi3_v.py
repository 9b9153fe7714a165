"""Phi-3-V: the image is scaled to as many square crops as it may have, and its shorter side is padded with white."""

import math

import msgspec
from PIL.Image import Image as Picture
from PIL.Image import Resampling, Transpose, new

from cypris.images.processors.base import Cut, Processor
from cypris.images.processors.pixels import Channels, normalized

CROP, CROP_FEATURES = 336, 12  # A crop's side, in pixels and in features.


class Cropping(msgspec.Struct):
    """The keys of preprocessor_config.json."""

    num_crops: int = 1
    image_mean: Channels = (0.48145466, 0.4578275, 0.40821073)
    image_std: Channels = (0.26862954, 0.26130258, 0.27577711)


class Phi3V(Processor):
    placeholder, feature_token = "<|image_N|>", "<|image|>"
    beside = "\n"
    encodes_apart = True

    def cut(self, picture: Picture) -> Cut:
        cropping = msgspec.convert(self.interface.image_processor, Cropping, strict=False)
        if picture.width < picture.height:  # Pillow rounds between its two passes, so their order shows.
            canvas = _fitted(picture.transpose(Transpose.TRANSPOSE), cropping.num_crops).transpose(Transpose.TRANSPOSE)
        else:
            canvas = _fitted(picture, cropping.num_crops)
        # The crops' grid, a separator, and a view of the whole. Each row has one more feature, for its end.
        across, down = (side // CROP * CROP_FEATURES for side in canvas.size)
        features = down * (across + 1) + 1 + CROP_FEATURES * (CROP_FEATURES + 1)
        return Cut({"canvas": normalized(canvas, cropping.image_mean, cropping.image_std)}, [features])

    def frame(self, texts: list[str], bos: str, *, open_ended: bool) -> list[str]:
        """The published processor begins the text after each image with a BOS too."""
        return [bos + text for text in texts]

    @property
    def raw_placeholder(self) -> str:
        return r"<\|image_(\d+)\|>"


def _fitted(wide: Picture, most_crops: int) -> Picture:
    ratio = wide.width / wide.height
    width = CROP * max(
        across for across in range(1, most_crops + 1) if across * math.ceil(across / ratio) <= most_crops
    )
    height = int(width / ratio)
    canvas = new("RGB", (width, math.ceil(height / CROP) * CROP), "white")
    canvas.paste(wide.resize((width, height), Resampling.BILINEAR), (0, (canvas.height - height) // 2))
    return canvas
