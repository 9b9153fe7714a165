"""Which layers share a page table. A page has room for the same number of layers in every group."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from cypris_kernels import invariance
from cypris_proto.description import LayerGroup, widest_group
from cypris_workers.models.config import DecoderConfig

MOST_PADDING = 0.1  # Of any one kind of layer. Smaller groups pad less, but each is a table to keep.


class Grouping(NamedTuple):
    groups: list[LayerGroup]  # The same on every rank.
    attending: list[list[int]]  # The stage's own layers, in each group of attention layers.
    recurrent: list[int]
    has_own_windows: bool = False  # A drafter's layers may see less than their group keeps.

    @property
    def depth(self) -> int:
        """The layers that a page has room for. A stage without attention has pages too, for its state.

        An encoder's layers take turns with the room for one.
        """
        return 1 if self.groups[0].transient else max(1, *map(len, self.attending))

    @property
    def shares_prefixes(self) -> bool:
        """Whether single tokens read a common prefix together. That takes all of its pages, and reorders their sums."""
        return self.groups == [LayerGroup()] and not self.has_own_windows and not invariance.required()


def group_layers(config: DecoderConfig, stages: list[range], stage: int) -> Grouping:
    """Layers with the same window form as few groups as pad little, in the stage that has the most of them."""
    if config.is_encoder:
        return Grouping([LayerGroup(transient=True)], [list(stages[stage])], [], any(config.windows))
    recurrent = config.recurrence.layers if config.recurrence else []
    attending = [[layer for layer in layers if layer not in recurrent] for layers in stages]
    most: Counter[int | None] = Counter()
    for layers in attending:
        most |= Counter(config.windows[layer] for layer in layers)
    size = next(
        size
        for size in range(max(most.values()), 0, -1)
        if all(-count % size < MOST_PADDING * count for count in most.values())
    )
    groups, own = [], []
    for window, count in most.items():
        layers, parts = [layer for layer in attending[stage] if config.windows[layer] == window], -(-count // size)
        groups += [LayerGroup(window)] * parts
        own += [layers[first::parts] for first in range(parts)]
    if recurrent:
        groups.append(LayerGroup(recurrent=True))
    return Grouping(groups, own, [layer for layer in stages[stage] if layer in recurrent])


def lodge_layers(windows: Sequence[int | None], groups: list[LayerGroup]) -> Grouping:
    """For a drafter, whose layers all use one of the model's page tables."""
    attending = [list(range(len(windows))) if index == widest_group(groups) else [] for index in range(len(groups))]
    return Grouping(groups, attending, [], any(windows))
