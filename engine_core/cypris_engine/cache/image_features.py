"""Which images' features the first stage holds, and which it computes before each step.

Only the step being built has a claim on any. An image that is dropped between two of its chunks is computed again, so
no request ever waits for room that another holds.
"""

from collections.abc import Iterator

from cypris_engine.request import Request
from cypris_proto.images import Image, ImageInterface
from cypris_proto.worker_messages import Step


class ImageFeatures:
    def __init__(self, images: ImageInterface | None, step_tokens: int) -> None:
        self.encoded = 0  # Images, so far.
        self._room = images.feature_room(step_tokens) if images else 0
        self._budget = step_tokens  # A step computes at most so many features, or one image of any size.
        self._cached: dict[bytes, int] = {}  # Features by digest, least recently used first.
        self._free = self._room
        self._spoilt: set[bytes] = set()  # Those of them that are to be computed anew before their next use.
        self._claimed: dict[bytes, int] = {}  # Those that the step being built reads.
        self._spent = 0  # Of its budget.

    def reach(self, request: Request, start: int, end: int) -> int:
        """How far the step being built can take the request from `start`, with the features of all its images."""
        claimed, spent = dict(self._claimed), self._spent
        for position, image in _images_within(request, start, end):
            if image.digest in claimed:
                continue
            claimed[image.digest] = image.features
            cost = 0 if self._has(image) else image.features
            if sum(claimed.values()) > self._room or (cost and spent and spent + cost > self._budget):
                return max(start, position)
            spent += cost
        return end

    def claim(self, request: Request, start: int, end: int, step: Step) -> None:
        """Within its `reach`."""
        if not request.images:
            return
        images = {image.digest: image for _, image in _images_within(request, start, end)}
        self._claimed |= {digest: image.features for digest, image in images.items()}
        for digest in self._spoilt & images.keys():
            self._drop(digest, step)
        for digest, image in images.items():
            if self._has(image):
                del self._cached[digest]
            else:
                self._make_room(image, step)
                step.new_images.append(image)
                self._free -= image.features
                self._spent += image.features
                self.encoded += 1
            self._cached[digest] = image.features

    def end_step(self) -> None:
        self._claimed, self._spent = {}, 0

    def forget(self, request: Request) -> None:
        """It has failed, perhaps because one of its images did."""
        self._spoilt |= request.image_data.keys() & self._cached.keys()

    def _has(self, image: Image) -> bool:
        return image.digest in self._cached and image.digest not in self._spoilt

    def _make_room(self, image: Image, step: Step) -> None:
        while self._free < image.features:
            self._drop(next(digest for digest in self._cached if digest not in self._claimed), step)

    def _drop(self, digest: bytes, step: Step) -> None:
        self._free += self._cached.pop(digest)
        self._spoilt.discard(digest)
        step.dropped_images.append(digest)


def _images_within(request: Request, start: int, end: int) -> Iterator[tuple[int, Image]]:
    for use in request.images:
        if use.start < end and start < use.end:
            yield use.start, request.image_data[use.digest]
