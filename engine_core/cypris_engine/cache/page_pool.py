"""The one pool of KV pages, with reference counts and an index of the reusable ones."""

from collections import OrderedDict

from cypris_engine.cache.swap_space import PageKey, SwapSpace


class PagePool:
    """Each page is in use, idle (unused but still findable by key), or blank. Pages count from 1."""

    def __init__(self, pages: int, swap_space: SwapSpace) -> None:
        self.total = pages
        self.drafted: set[int] = set()  # Pages that the drafter has filled its side of.
        self._swap_space = swap_space
        self._users = [0] * (pages + 1)
        self._blank = list(range(pages, 0, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()  # Least recently used first.
        self._page_of: dict[PageKey, int] = {}
        self._key_of: dict[int, PageKey] = {}

    @property
    def available(self) -> int:
        return len(self._blank) + len(self._idle)

    def find(self, key: PageKey) -> int | None:
        return self._page_of.get(key)

    def is_idle(self, page: int) -> bool:
        return page in self._idle

    def allocate(self) -> int:
        page = self._blank.pop() if self._blank else self._evict()
        self._users[page] = 1
        self.drafted.discard(page)
        return page

    def share(self, page: int) -> None:
        self._users[page] += 1
        self._idle.pop(page, None)

    def release(self, page: int) -> None:
        self._users[page] -= 1
        if self._users[page]:
            return
        if page in self._key_of:
            self._idle[page] = None
        else:
            self._blank.append(page)

    def publish(self, page: int, key: PageKey) -> None:
        """Make a full page findable, unless another with the same contents already is."""
        if self._page_of.setdefault(key, page) == page:
            self._key_of[page] = key

    def forget(self, key: PageKey) -> None:
        if (page := self._page_of.pop(key, None)) is None:
            return
        del self._key_of[page]
        if page in self._idle:
            del self._idle[page]
            self._blank.append(page)

    def _evict(self) -> int:
        page, _ = self._idle.popitem(last=False)
        key = self._key_of.pop(page)
        del self._page_of[key]
        if self._swap_space.total:
            self._swap_space.save(page, key)
        return page
