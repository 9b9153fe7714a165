"""The few sizes that steps are padded to on a GPU, so that each has a graph."""

from bisect import bisect_left

import torch


class Buckets:
    def __init__(self, largest: int, smallest: int = 1, grain: int = 16) -> None:
        """Sizes double up to `grain`, then grow by it, or by an eighth when that is more."""
        self.sizes = [min(smallest, largest)]
        while (size := self.sizes[-1]) < largest:
            eighth = 2 ** (size.bit_length() - 1) // 8
            self.sizes.append(min(largest, size + max(min(size, grain), eighth)))

    def fit(self, size: int) -> int:
        return self.sizes[bisect_left(self.sizes, size)]

    def pad(self, size: int, device: torch.device) -> int:
        return self.fit(size) if device.type == "cuda" else size


def doubling(largest: int, smallest: int = 1) -> Buckets:
    return Buckets(largest, smallest, grain=largest)


def step_buckets(step_tokens: int, lines: int) -> tuple[Buckets, Buckets]:
    """For the tokens of a step in which some row has several, and for its single tokens or lines of logits."""
    return Buckets(step_tokens, smallest=16, grain=32), Buckets(lines)
