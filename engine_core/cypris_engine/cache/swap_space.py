"""The prefix cache's second tier: slots in host memory, for the pages that the pool evicts."""

from collections import OrderedDict

PageKey = tuple[int, bytes]  # A layer group, and the hash of all tokens up to the page's end.


class SwapSpace:
    """Also collects the copies of the step being built. They apply in no order, so no slot is both read and written.

    A slot keeps its contents when they are restored, and their next eviction then needs no copy. Slots count from 1.
    """

    def __init__(self, slots: int) -> None:
        self.total = slots
        self.slot_of: dict[PageKey, int] = {}
        self._blank = list(range(slots, 0, -1))
        self._replaceable: OrderedDict[PageKey, None] = OrderedDict()  # Least recently used first.
        self._reserved: list[PageKey] = []  # All other keys, until the step is complete.
        self._saves: dict[int, int] = {}  # The page that each slot is written from.
        self._restores: dict[int, int] = {}  # The slot that each page is filled from.

    def save(self, page: int, key: PageKey) -> None:
        """Keep an evicted page, unless every slot is reserved."""
        if key in self.slot_of:
            if key in self._replaceable:
                self._replaceable.move_to_end(key)
            return
        if not self._blank and self._replaceable:
            self.forget(next(iter(self._replaceable)))
        if self._blank:
            slot = self.slot_of[key] = self._blank.pop()
            self._replaceable[key] = None
            self._saves[slot] = page

    def reserve(self, keys: list[PageKey]) -> bool:
        """Keep these slots through the step. False if it writes one of them, which only the next can then read."""
        for key in keys:
            if key in self._replaceable:
                del self._replaceable[key]
                self._reserved.append(key)
        return not any(self.slot_of[key] in self._saves for key in keys)

    def restore(self, page: int, key: PageKey) -> None:
        """Fill a page from a reserved slot."""
        self._restores[page] = self.slot_of[key]

    def forget(self, key: PageKey) -> None:
        if slot := self.slot_of.pop(key, 0):
            del self._replaceable[key]
            self._saves.pop(slot, None)
            self._blank.append(slot)

    def take_swaps(self) -> list[tuple[int, int, int]]:
        """Complete the step, and return its `Step.swaps`."""
        swaps = [(page, slot, self._restores.pop(page, 0)) for slot, page in self._saves.items()]
        swaps += [(page, 0, slot) for page, slot in self._restores.items()]
        self._replaceable.update(dict.fromkeys(self._reserved))
        self._reserved, self._saves, self._restores = [], {}, {}
        return swaps
