"""How far a server's logprobs may be from the reference's."""

from typing import NamedTuple


class Tolerance(NamedTuple):
    error: float
    outliers: float  # The share of tokens that may be farther: near a tie, rounding picks another expert or FP8 value.

    def admits(self, errors):
        """One for each token. NaN is an outlier."""
        return (~(errors <= self.error)).sum() <= self.outliers * len(errors)


# By the activations' type: without the FP8 cache, and with it.
TOLERANCES = {
    "float32": (Tolerance(0.001, 0), Tolerance(0.01, 0.03)),
    "float16": (Tolerance(0.15, 0.05), Tolerance(0.15, 0.05)),
}


def tolerance_of(dtype, has_fp8_cache):
    return TOLERANCES[dtype][has_fp8_cache]
