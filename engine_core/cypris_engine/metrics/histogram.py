"""A histogram that is cheap enough to update for every token, which prometheus_client's locking one is not."""

from bisect import bisect_left
from itertools import accumulate

SECONDS = [round(scale * 10.0**power, 4) for power in range(-3, 3) for scale in (1, 2.5, 5, 7.5)]
TOKENS = [float(scale * 10**power) for power in range(6) for scale in (1, 2, 5)]
CHOICES = [1.0, 2.0, 5.0, 10.0, 20.0]


class Histogram:
    def __init__(self, name: str, meaning: str, bounds: list[float]) -> None:
        self.name, self.meaning, self._bounds = name, meaning, bounds
        self._counts = [0] * (len(bounds) + 1)
        self.sum = 0.0

    def observe(self, total: float, count: int = 1) -> None:
        """So many values, which share the total equally."""
        self._counts[bisect_left(self._bounds, total / count)] += count
        self.sum += total

    def buckets(self) -> list[tuple[str, int]]:
        return list(zip([*map(str, self._bounds), "+Inf"], accumulate(self._counts), strict=True))
