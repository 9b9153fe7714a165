"""How adapters lie on the device, and which of them each token of a pass has."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from cypris_kernels import invariance

GRAIN = 16  # Ranks are padded to multiples of this, and matrices start on them.
MOST_PARTS = 3
NO_TOKEN = -1
# The first entries of a directory. The rank of token rows is their count, and they lie where a down matrix would.
EMBEDDING_ROWS, HEAD_ROWS, EMBEDDING, HEAD, FIRST_LAYER = range(5)


class Slots(NamedTuple):
    """An adapter's matrices lie one after another at their own ranks, so a low rank costs little in a large slot.

    A down matrix is [rank, inputs], and an up matrix is [rank, outputs] with the scale in it. The integer tables have
    one more line than `weights`: the last is for tokens without an adapter, and lists nothing.
    """

    weights: Tensor  # [slots, elements]
    directory: Tensor  # [slots + 1, entries, 3] int32: a rank or 0, and in grains where down and up start.
    token_ids: Tensor  # [slots + 1, 2, most] int32: those of the embedding's rows and the head's, then NO_TOKEN.
    most_rank: int

    @property
    def strides(self) -> dict[str, int]:
        """As constants of a kernel."""
        return {"SLOT_GRAINS": self.weights.shape[1] // GRAIN, "ENTRIES": self.directory.shape[1], "GRAIN": GRAIN}


class Site(NamedTuple):
    """A matrix product that adapters add to. Its parts have neighbouring entries."""

    entry: int
    inputs: int
    outputs: tuple[int, ...]  # Of each part.


class Tiles(NamedTuple):
    """The tokens, in groups that have one slot. All are int32."""

    tokens: Tensor  # [tiles, height], then NO_TOKEN.
    slots: Tensor  # [tiles]
    arrivals: Tensor  # For each block of a split product, the splits that have finished. All zero between launches.

    @property
    def height(self) -> int:
        return self.tokens.shape[1]


@dataclass(frozen=True)
class Selection:
    slots: Slots
    token_slots: Tensor  # [tokens] int32
    tiles: Tiles | None = None  # On a GPU.

    @cached_property
    def members(self) -> list[tuple[int, list[list[int]], Tensor | slice]]:
        """For the host: each slot in use, with its directory and its tokens.

        torch's products round by their shape, so where that must not show, a slot is listed for each of its tokens.
        """
        found: list[tuple[int, list[list[int]], Tensor | slice]] = []
        for slot in set(self.token_slots.tolist()) - {len(self.slots.weights)}:
            own = (self.token_slots == slot).nonzero()[:, 0]
            first, end, directory = int(own[0]), int(own[-1]) + 1, self.slots.directory[slot].tolist()
            if invariance.required():
                found += [(slot, directory, slice(token, token + 1)) for token in own.tolist()]
            else:
                found.append((slot, directory, slice(first, end) if end - first == len(own) else own))
        return found
