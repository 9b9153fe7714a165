"""A tensor that waits in host memory, from where it reaches the device without holding up the steps."""

import torch
from torch import Tensor

from cypris_workers.pinning import host_block

PIECE_BYTES = 2**22  # No thread can launch while the driver pins memory, which takes about 1 ms for this much.


class HostCopy:
    def __init__(self, values: Tensor, device: torch.device) -> None:
        self.nbytes, parts = values.nbytes, values.reshape(-1).split(PIECE_BYTES // values.element_size())
        self._pieces = [host_block(part.nbytes, device).view(part.dtype).copy_(part) for part in parts if len(part)]

    def send_to(self, target: Tensor) -> None:
        """To its first elements. This object must live until the device has done what is queued."""
        start = 0
        for piece in self._pieces:
            target.view(-1)[start : start + len(piece)].copy_(piece, non_blocking=True)
            start += len(piece)
