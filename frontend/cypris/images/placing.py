"""A prompt, and the places of its images."""

from msgspec import Struct

from cypris_proto.images import Image, ImageUse


class Prompt(Struct, frozen=True):
    tokens: list[int]
    images: list[ImageUse] = []  # In order.
    whole_spans: list[tuple[int, int]] = []
    image_data: dict[bytes, Image] = {}  # By digest.
