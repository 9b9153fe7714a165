"""The features of recent images, on the device. The core decides which they are."""

import logging

import numpy as np
import torch
from torch import Tensor

from cypris_kernels.attention.work import Ints
from cypris_proto.description import Buffer, Sizes
from cypris_proto.images import Array, Image, ImageInterface
from cypris_proto.worker_messages import Step
from cypris_workers.runner.launching.transfer import to_device
from cypris_workers.runner.setup import Setup
from cypris_workers.vision.tower import Tower

NO_FEATURE = 0  # The line of a token that keeps its embedding.

log = logging.getLogger(__name__)


def features_bytes(interface: ImageInterface, setup: Setup) -> Buffer:
    """The lines, and a step's copies of them."""
    line, fixed = setup.config.hidden * setup.dtype.itemsize, interface.feature_room(0)
    return Buffer((1 + fixed) * line, per_step_token=(interface.feature_room(1) - fixed + 2) * line)


class ImageFeatures:
    """An image takes any lines that are free, so what the core counts as room is room."""

    def __init__(self, tower: Tower, setup: Setup, sizes: Sizes) -> None:
        room = tower.interface.feature_room(sizes.step_tokens)
        self._tower, self._device = tower, setup.device
        self._lines = torch.zeros(1 + room, setup.config.hidden, dtype=setup.dtype, device=setup.device)
        self._free: Ints = np.arange(1, 1 + room, dtype=np.int32)
        self.lines_of: dict[bytes, Ints] = {}  # By digest.

    def take_in(self, step: Step) -> None:
        if step.dropped_images:
            self._free = np.concatenate([self._free, *map(self.lines_of.pop, step.dropped_images)])
        for image in step.new_images:
            self.lines_of[image.digest], self._free = np.split(self._free, [image.features])
            self._lines[to_device(self.lines_of[image.digest], self._device)] = self._encode(image)

    def put(self, lines: Tensor, embeddings: Tensor) -> Tensor:
        return torch.where((lines == NO_FEATURE)[:, None], embeddings, self._lines[lines])

    def _encode(self, image: Image) -> Tensor:
        """A failure gives NaN, which ends the requests that have the image, on whichever rank samples."""
        try:
            features = self._tower.encode({name: self._tensor(array) for name, array in image.arrays.items()})
            if (shape := tuple(features.shape)) != (image.features, self._lines.shape[1]):
                raise ValueError(f"its features have the shape {shape}, and its prompt has places for {image.features}")
        except Exception as error:  # The arrays can make a tower raise anything.
            log.error("The vision tower failed on an image: %s: %s", type(error).__name__, error)
            return self._lines.new_full((), torch.nan)
        return features.to(self._lines.dtype)

    def _tensor(self, array: Array) -> Tensor:
        """Not through pinned memory: torch would keep a block of each size that images have."""
        raw = torch.from_numpy(np.frombuffer(array.data, np.uint8).copy())
        return raw.view(getattr(torch, array.dtype)).view(array.shape).to(self._device, non_blocking=True)
