"""What the runner asks of a vision tower."""

from typing import Protocol

from torch import Tensor

from cypris_proto.images import ImageInterface


class Tower(Protocol):
    """Each rank of the first stage has all of it."""

    interface: ImageInterface
    scratch_bytes: int  # The most that `encode` takes on the device, its inputs and its result included.

    def warm_up(self) -> None:
        """Once it is filled, so that no request waits for a library to load."""

    def encode(self, arrays: dict[str, Tensor]) -> Tensor:
        """From one image's arrays, on the device, to [features, hidden]."""
