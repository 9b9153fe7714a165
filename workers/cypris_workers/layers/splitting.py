"""How a layer is divided among the ranks of a stage."""

from abc import ABC, abstractmethod

from cypris_workers.formats.cutting import Cut
from cypris_workers.parallel.peers import Peers
from cypris_workers.parallel.shares import Share


class Splittable(ABC):
    """A layer that takes and returns the same tensors on all ranks of a stage, and divides the work between."""

    @abstractmethod
    def split(self, share: Share, peers: Peers) -> None:
        """Its matrices have the forms of the whole checkpoint's."""

    def parameter_cuts(self, share: Share) -> dict[str, Cut]:
        """What the rank holds of parameters that are no part of a matrix, by their paths within the layer."""
        return {}


def lanes_of(heads: range, size: int) -> range:
    return range(heads.start * size, heads.stop * size)
