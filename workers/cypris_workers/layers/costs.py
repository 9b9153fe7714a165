"""What blocks need beyond plain attention and a dense MLP, for the memory plan."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from msgspec.structs import astuple
from torch import nn

from cypris_proto.description import Buffer


class Costs(NamedTuple):
    scratch: Buffer = Buffer()  # While the block runs.
    launches: int = 0  # Besides one for each of its matrices. A graph keeps each.


class Costly(ABC):
    @abstractmethod
    def costs(self, dtype: torch.dtype) -> Costs:
        """After the block has been split, and its matrices have their layouts."""


def costs_of(model: nn.Module, dtype: torch.dtype) -> Costs:
    costs = [Costs(), *(block.costs(dtype) for block in model.modules() if isinstance(block, Costly))]
    largest = Buffer(*map(max, zip(*(astuple(each.scratch) for each in costs), strict=True)))
    return Costs(largest, sum(each.launches for each in costs))
