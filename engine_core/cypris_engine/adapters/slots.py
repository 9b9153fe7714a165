"""Which adapters are in the device's slots, and whose turn it is when there are too few.

An adapter that finds no idle slot closes the one with the fewest requests. A closed slot still serves those who were
waiting when it was filled, so each turn is a batch, but later arrivals wait until it has changed hands.
"""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from cypris_engine.request import Request
from cypris_proto.adapters import NO_ADAPTER, AdapterKind
from cypris_proto.config import AdapterConfig
from cypris_proto.worker_messages import Step


@dataclass(eq=False)
class _Slot:
    index: int
    adapter: int = NO_ADAPTER
    users: int = 0  # Requests that hold a row.
    filled_at: float = 0.0


class _Shelf:
    """The slots of one kind of adapter."""

    def __init__(self, count: int) -> None:
        self.slots = [_Slot(index) for index in range(count)]
        self.idle = dict.fromkeys(self.slots)  # Least recently used first.

    def to_close(self) -> list[_Slot]:
        """The next is last. Half stay open, since a slot that drains leaves rows empty."""
        return sorted(self.slots, key=lambda slot: slot.users)[: (len(self.slots) + 1) // 2][::-1]


class AdapterSlots:
    def __init__(self, options: AdapterConfig) -> None:
        self._shelves: dict[AdapterKind, _Shelf] = {
            "lora": _Shelf(options.lora_slots),
            "soft prompt": _Shelf(options.soft_prompt_slots),
        }
        self._resident: dict[int, _Slot] = {}  # By adapter.

    def admissible(self, waiting: Iterable[Request]) -> Iterator[Request]:
        """Those that could have a slot now, each on its own: after a `take`, ask again."""
        unplaced: set[int] = set()
        closed: set[_Slot] = set()
        to_close: dict[AdapterKind, list[_Slot]] = {}
        for request in waiting:
            if (adapter := request.adapter) is None:
                yield request
            elif adapter.id in unplaced:
                continue
            elif slot := self._resident.get(adapter.id):
                if slot not in closed or request.times.arrived <= slot.filled_at:
                    yield request
            elif (shelf := self._shelves[kind := adapter.source.kind]).idle:
                yield request
            else:
                unplaced.add(adapter.id)
                if kind not in to_close:
                    to_close[kind] = shelf.to_close()
                if to_close[kind]:
                    closed.add(to_close[kind].pop())

    def take(self, request: Request, step: Step) -> None:
        if (adapter := request.adapter) is None:
            return
        idle = self._shelves[adapter.source.kind].idle
        if not (slot := self._resident.get(adapter.id)):
            slot = self._resident[adapter.id] = next(iter(idle))
            self._resident.pop(slot.adapter, None)
            slot.adapter, slot.filled_at = adapter.id, time.monotonic()
            step.installs.append((adapter.id, slot.index))
        idle.pop(slot, None)
        slot.users += 1

    def give_back(self, request: Request) -> None:
        """Steps run in order, so the next one may already fill the slot anew."""
        if (adapter := request.adapter) is None:
            return
        slot = self._resident[adapter.id]
        slot.users -= 1
        if not slot.users:
            self._shelves[adapter.source.kind].idle[slot] = None
