"""What a family writes for its tower. Loading, placing and running it are the same for all."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, TypeVar

import msgspec
import torch
from msgspec import Struct
from torch import Tensor, nn

from cypris_proto.errors import StartupError
from cypris_workers.checkpoint.json_files import Json
from cypris_workers.checkpoint.sources import Source
from cypris_workers.vision.wiring import Names

Keys = TypeVar("Keys", bound=Struct)
Arrays = dict[str, Tensor]

PATCHES_AT_ONCE = 8192  # Enough to keep a GPU busy.


@dataclass(frozen=True)
class Settings:
    config: Json
    image_processor: Json
    processor: Json
    hidden: int  # The language model's.

    def read(self, keys: type[Keys]) -> Keys:
        """Those of the image processor's that decide how large an image gets."""
        try:
            return msgspec.convert({key: each for key, each in self.image_processor.items() if each is not None}, keys)
        except msgspec.ValidationError as error:
            raise StartupError(f"the image processor's settings or --mm-processor-kwargs are wrong: {error}") from None


class Encoder(nn.Module, ABC):
    """It is built from `Settings`. Its parameters get no memory then, and its buffers do.

    A parameter has its name in the checkpoint, but that a leading "model." and an inner "vision_model." are optional.
    """

    ADJUSTABLE: ClassVar[Names] = ()  # Keys for --mm-processor-kwargs, besides those that the checkpoint's file has.
    UNUSED: ClassVar[Names] = ()  # Patterns of tensors that checkpoints may have, and that fill nothing.
    EXACT: ClassVar[Names] = ()  # Patterns of parameters that stay float32.
    OVERFLOWS_FLOAT16: ClassVar[bool] = False

    most_features: int  # Of one image.
    embedded_tokens: list[int] | None = None  # Whose rows of the language model's embedding fill `embedded`.

    @classmethod
    def adjust(cls, image_processor: Json, changes: Json) -> Json:
        """Applies --mm-processor-kwargs."""
        return image_processor | changes

    def source(self, key: str, shape: tuple[int, ...]) -> Source:
        """For the parameter of this shape that the checkpoint's tensor `key` fills."""
        return Source(key, shape)

    @abstractmethod
    def forward(self, arrays: Arrays) -> Tensor:
        """From one image's arrays to [features, hidden]."""

    @abstractmethod
    def sample(self, features: int) -> Arrays:
        """The arrays of a blank image with about so many features, or the nearest that an image can have."""

    @abstractmethod
    def scratch_bytes(self, features: int, element: int) -> int:
        """For an image of at most so many, besides its arrays and its result. A number takes `element` bytes."""


def layer_bytes(width: int, mlp_width: int, element: int) -> int:
    """What a patch takes in a transformer's layer. Norms may work in float32, and an activation in three steps."""
    return element * (8 * width + 3 * mlp_width) + 8 * width


def tiles_at_once(patches: int) -> int:
    return max(1, PATCHES_AT_ONCE // patches)


def by_few_tiles(encode: Callable[[Tensor], Tensor], tiles: Tensor, patches: int) -> Tensor:
    """In even batches of at most `tiles_at_once`."""
    return torch.cat([encode(batch) for batch in tiles.tensor_split(-(-len(tiles) // tiles_at_once(patches)))])
