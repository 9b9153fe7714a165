"""The few sizes that steps are padded to on a GPU, so that each has a graph."""

from bisect import bisect_left
from typing import NamedTuple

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


class PassBuckets(NamedTuple):
    runs: Buckets  # For the tokens of a pass in which some row has several.
    singles: Buckets  # For those of any other, and for lines of logits.


def step_buckets(step_tokens: int, lines: int) -> PassBuckets:
    return PassBuckets(Buckets(step_tokens, smallest=16, grain=32), Buckets(lines))
