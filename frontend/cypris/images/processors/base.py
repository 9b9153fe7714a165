"""What the families share. Opening a processor imports nothing heavy, since only `process` needs it."""

import copy
import functools
import importlib
import re
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from msgspec import Struct

from cypris.errors import BadRequestError
from cypris_proto.images import Image, ImageInterface

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

# transformers' image processors, by the starts of their names.
FOLDERS = {
    name: name.lower()
    for name in ("Blip", "Chameleon", "CLIP", "Fuyu", "Gemma3", "Idefics3", "Llava", "Siglip", "SmolVLM")
} | {"GotOcr2": "got_ocr2", "LlavaNext": "llava_next", "Qwen2VL": "qwen2_vl"}

Arrays = dict[str, Any]  # Of numpy.
Pieces = list[str | int]  # What stands for an image in a prompt: text, and the lengths of its runs of features.


class Processed(Struct, frozen=True):
    image: Image
    pieces: Pieces
    columns: int = 0  # As in `ImageUse`.


class Cut(NamedTuple):
    arrays: Arrays
    pieces: Pieces
    columns: int = 0


class Processor(ABC):
    placeholder = "<image>"  # What templates and raw prompts have for an image.
    written = "{}"  # What a template that knows no images is given in a message's text, around the placeholder.
    beside = ""  # What parts an image from a message's other parts.
    feature_token = "<image>"  # It holds a feature's place. The model never reads it.
    controls: tuple[str, ...] = ()  # The other tokens of `pieces` and `frame`, which quoted text must not give.
    words: tuple[str, ...] = ()  # Entries of the vocabulary that are read whole, though no merge leads to them.
    template: str | None = None  # For checkpoints that publish none.
    needs_bos = False  # Whatever the tokenizer's settings and the request say.
    images_first = False  # They open the prompt, before any BOS, wherever the text has them.
    encodes_apart = False  # The text between images is encoded a stretch at a time.
    whole: Literal["nothing", "runs", "prompt"] = "nothing"  # Whose tokens see one another.
    most_ratio = 200  # Of the longer side to the shorter.
    image_processor = ""  # One of FOLDERS, for settings that name none of them.
    needs_torch = False  # transformers imports it wherever it is installed, but few processors use it.

    def __init__(self, interface: ImageInterface) -> None:
        self.interface = interface

    def process(self, picture: "Picture", salt: str) -> Processed:
        """`picture` is RGB."""
        from cypris.images.processors.arrays import pack

        size = f"{picture.width}x{picture.height} pixels"
        if max(picture.size) > self.most_ratio * min(picture.size):
            problem = f"it has {size}, and this model takes no side over {self.most_ratio} times as long as the other"
            raise BadRequestError("image", problem)
        try:
            cut = self.cut(picture)
        except ValueError as error:
            raise BadRequestError("image", f"this model's processor cannot take it at {size}: {error}") from None
        features = sum(piece for piece in cut.pieces if isinstance(piece, int))
        most = self.interface.most_features
        if features > most:
            problem = f"at {size} it takes {features} tokens, and the limit is {most}: see --mm-processor-kwargs"
            raise BadRequestError("image", problem)
        return Processed(pack(cut.arrays, features, self.interface.dtype, salt), cut.pieces, cut.columns)

    @abstractmethod
    def cut(self, picture: "Picture") -> Cut:
        """A ValueError says why it cannot."""

    def pieces(self, processed: Processed, index: int) -> Pieces:
        """For the prompt's image of that index, which some families write."""
        return processed.pieces

    def frame(self, texts: list[str], bos: str, *, open_ended: bool) -> list[str]:
        """Completes the `texts` before, between and after the images.

        What follows `bos` is encoded as a text of its own, with one BOS. It is empty where none is wanted.
        """
        first, *others = texts
        return [bos + first, *others]

    @property
    def reserved(self) -> tuple[str, ...]:
        return self.placeholder, self.feature_token, *self.controls

    @property
    def raw_placeholder(self) -> str:
        """A pattern. If it has a group, that is the image's number, from 1."""
        return re.escape(self.placeholder)

    def run(self, picture: "Picture", **settings: Any) -> Arrays:
        return dict(self.library(images=[picture], return_tensors="np", **settings))

    @functools.cached_property
    def library(self) -> Any:
        """transformers' image processor, in the variant that needs no torchvision."""
        settings = self.interface.image_processor
        named = (settings.get("image_processor_type") or "").partition("ImageProcessor")[0]
        name = named if named in FOLDERS else self.image_processor
        # Not from the top of the package, where 5.17 wants torchvision for some of these too.
        module = importlib.import_module(f"transformers.models.{FOLDERS[name]}.image_processing_pil_{FOLDERS[name]}")
        return getattr(module, f"{name}ImageProcessorPil").from_dict(settings)

    @functools.cached_property
    def config(self) -> Any:
        """With the defaults that config.json leaves out."""
        import transformers

        return transformers.CONFIG_MAPPING[self.interface.family].from_dict(copy.deepcopy(self.interface.config))


def plain_template(between: str) -> str:
    """The turns' texts, and no roles."""
    return f"{{{{ messages | map(attribute='content') | join({between!r}) }}}}"
