"""The one pool of KV pages, with reference counts and an index of the reusable ones."""

from collections import OrderedDict

PageKey = tuple[int, bytes]  # A layer group, and the hash of all tokens up to the page's end.


class PagePool:
    """Each page is in use, idle (unused but still findable by key), or blank. Pages count from 1."""

    def __init__(self, pages: int) -> None:
        self.total = pages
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
        if not self._blank:
            self.forget(next(iter(self._idle)))
        page = self._blank.pop()
        self._users[page] = 1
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

    def forget(self, page: int) -> None:
        if (key := self._key_of.pop(page, None)) is None:
            return
        del self._page_of[key]
        if page in self._idle:
            del self._idle[page]
            self._blank.append(page)
