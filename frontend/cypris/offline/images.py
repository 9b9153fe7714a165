"""The forms in which `LLM` takes images: URLs, PIL images, arrays of pixels, paths, and the bytes of files."""

import os
from collections.abc import Mapping
from typing import Any

from cypris.errors import BadRequestError
from cypris.images.pictures import Picture
from cypris.served_model import ServedModel

_PLACE_KEEPER = {"type": "image"}


def pictures_of(data: Any, model: ServedModel) -> list[Picture]:
    """From a prompt's `multi_modal_data`."""
    if not isinstance(data := data or {}, Mapping) or any(kind != "image" for kind in data):
        raise BadRequestError("multi_modal_data", 'it must be {"image": ...}, with one image or a list')
    given, field = data.get("image"), "multi_modal_data.image"
    if not (listed := [] if given is None else given if isinstance(given, list | tuple) else [given]):
        return []
    if not model.abilities.images:
        raise BadRequestError("multi_modal_data", model.abilities.why_no_images)
    model.prompts.check_image_count(len(listed), field)
    return [_picture(image, f"{field}[{index}]") for index, image in enumerate(listed)]


def set_aside(messages: Any) -> tuple[Any, dict[tuple[int, int], Picture]]:
    """The messages as JSON can hold them, and the images that it cannot, by their message and part."""
    if not isinstance(messages, list | tuple):
        return messages, {}
    plain, pictures = list(messages), {}
    for turn, message in enumerate(messages):
        if isinstance(message, Mapping) and isinstance(parts := message.get("content"), list | tuple):
            plain[turn] = {**message, "content": (kept := list(parts))}
            for place, part in enumerate(parts):
                if (image := _object_in(part)) is not None:
                    pictures[turn, place] = _picture(image, f"messages[{turn}].content[{place}]")
                    kept[place] = _PLACE_KEEPER
    return plain, pictures


def _object_in(part: Any) -> Any:
    """vLLM's part, transformers', or the image itself."""
    match part:
        case {"image_pil": image}:
            return image
        case {"type": "image", "image": image} if not isinstance(image, str):
            return image
    return part if _is_image(part) else None


def _picture(image: Any, where: str) -> Picture:
    """A string is never a path, since it may come from a stranger's message."""
    if isinstance(image, str):
        return Picture.at(image, where)
    if not _is_image(image):
        raise BadRequestError(where, "an image is a PIL image, a NumPy array, a Path, a file's bytes or a URL")
    return Picture(where, image)


def _is_image(given: Any) -> bool:
    """By the class, since PIL's answer to `__array_interface__` is all the pixels."""
    return isinstance(given, bytes | os.PathLike) or hasattr(type(given), "__array_interface__")
