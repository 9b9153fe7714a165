"""Makes one of torch's own functions invariant on a CPU."""

from collections.abc import Callable

import torch
from torch import Tensor

from cypris_kernels import invariance


def by_token(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """`function(x)`, where each line of x is a token's and affects no other.

    torch's sigmoid and its kin round the last few elements of a tensor differently from those that fill whole vectors.
    With a call for each token, an element's way no longer depends on the lines before it.
    """
    if invariance.required() and x.is_cpu and len(x) > 1:
        return torch.cat([function(line) for line in x.split(1)])
    return function(x)
