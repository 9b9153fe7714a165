"""Images, from a frontend's processor to a rank's vision tower."""

from typing import Any, Literal

from msgspec import Struct

ArrayType = Literal["float32", "float16", "bfloat16", "int64", "bool"]


class Array(Struct, frozen=True):
    dtype: ArrayType
    shape: tuple[int, ...]
    data: memoryview  # Native and row-major. Once decoded, it is a view of the message.


class Image(Struct, frozen=True):
    """What the processor makes of one image."""

    digest: bytes  # Images with the same one have the same features.
    features: int  # The vectors that the tower makes of it.
    arrays: dict[str, Array]


class ImageUse(Struct, frozen=True):
    """Where a prompt has an image. The features replace the embeddings of the tokens in its runs, in order."""

    digest: bytes
    runs: list[tuple[int, int]]  # Sorted [start, end) ranges.
    columns: int = 0  # Of its grid of features, for a model whose RoPE has several axes. It then has one run.

    @property
    def start(self) -> int:
        return self.runs[0][0]

    @property
    def end(self) -> int:
        return self.runs[-1][1]

    @property
    def features(self) -> int:
        return sum(end - start for start, end in self.runs)

    def moved(self, by: int) -> "ImageUse":
        return ImageUse(self.digest, [(start + by, end + by) for start, end in self.runs], self.columns)


class ImageInterface(Struct, frozen=True):
    """All that a frontend needs to turn an image into arrays and placeholder tokens."""

    family: str  # A model_type, such as idefics3.
    config: dict[str, Any]  # config.json
    image_processor: dict[str, Any]  # Its settings, from whichever file has them, after --mm-processor-kwargs.
    processor: dict[str, Any]  # The rest of processor_config.json.
    dtype: ArrayType  # The tower's, to which pixels are rounded before they travel.
    most_features: int  # Of one image.
    most_images: int  # In one prompt.

    def feature_room(self, step_tokens: int) -> int:
        """The features that a rank keeps: any step's, the images that it ends within, and some for later requests."""
        return 2 * self.most_features + 4 * step_tokens
