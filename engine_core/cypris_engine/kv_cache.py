"""Which pages each request holds, and which it can take over from the prefix cache.

Workers run steps in order, and within a layer they write a step's KV before any of it is read. So a
page is published as soon as the step that fills it is scheduled, and is reused as soon as it is
released: whatever is in flight has finished with it by the time that a later step touches it.
"""

import hashlib

from cypris_engine.page_pool import PagePool
from cypris_engine.request import Request
from cypris_proto.description import LayerGroup

GIVEN_BACK = 0


class FullAttention:
    """A layer group's policy says which pages are still needed."""

    def first_needed(self, position: int) -> int:
        """The earliest position whose KV is read by the token at `position` or a later one."""
        return 0


class SlidingWindow(FullAttention):
    def __init__(self, window: int) -> None:
        self._window = window

    def first_needed(self, position: int) -> int:
        return max(0, position - self._window + 1)


class KVCache:
    def __init__(self, pages: int, page_size: int, layer_groups: list[LayerGroup]) -> None:
        self.pool = PagePool(pages)
        self._page_size = page_size
        self._policies = [SlidingWindow(group.window) if group.window else FullAttention() for group in layer_groups]

    def match(self, request: Request) -> int:
        """How many leading tokens need no computing: the longest prefix that every group has pages for."""
        # The last token always runs, for its logits; so does each one that precedes an unscored token.
        limit = (request.next_scored if request.scores_prompt else len(request.tokens)) - 1
        hashes = self._hashes(request, limit // self._page_size)
        cached_since = [0] * len(self._policies)  # Per group, where the current run of cached pages began.
        best = 0
        for index in range(limit // self._page_size):
            end = (index + 1) * self._page_size
            usable = request.cut_at_or_before(end) == end
            for group, policy in enumerate(self._policies):
                if self.pool.find((group, hashes[index])) is None:
                    cached_since[group] = end
                    if policy.first_needed(limit) < end:  # No longer prefix can do without this page.
                        return best
                usable = usable and cached_since[group] <= policy.first_needed(end)
            if usable:
                best = end
        return best

    def admit(self, request: Request, matched: int) -> bool:
        """Take the pages of the `matched` tokens, provided that the pool also has room for the other tokens."""
        hit_pages = matched // self._page_size
        tables = []
        for group, policy in enumerate(self._policies):
            first = policy.first_needed(matched) // self._page_size
            found = (self.pool.find((group, digest)) for digest in request.page_hashes[first:hit_pages])
            tables.append([GIVEN_BACK] * first + [page for page in found if page])
        hits = [page for table in tables for page in table if page]
        missing = (self._pages_for(len(request.tokens)) - hit_pages) * len(tables)
        if missing + sum(map(self.pool.is_idle, hits)) > self.pool.available:
            return False
        for page in hits:
            self.pool.share(page)
        request.page_tables, request.published_pages, request.scheduled = tables, hit_pages, matched
        return True

    def extend(self, request: Request, end: int) -> bool:
        """Give the request pages up to position `end`, which the step being built computes. False if short."""
        tables = request.page_tables
        if missing := self._pages_for(end) - len(tables[0]):
            self._give_back_unneeded(request)
            if missing * len(tables) > self.pool.available:
                return False
            for table in tables:
                table.extend(self.pool.allocate() for _ in range(missing))
        self._publish(request, end)
        return True

    def release(self, request: Request, *, reusable: bool = True) -> None:
        if reusable:
            self._publish(request, request.scheduled)
        # Last pages first: they are then evicted before the prefix that they are useless without.
        for pages in reversed(list(zip(*request.page_tables, strict=True))):
            for page in filter(None, pages):
                if not reusable:
                    self.pool.forget(page)
                self.pool.release(page)
        request.page_tables, request.published_pages, request.scheduled = [], 0, 0

    def _give_back_unneeded(self, request: Request) -> None:
        for policy, table in zip(self._policies, request.page_tables, strict=True):
            index = policy.first_needed(request.scheduled) // self._page_size - 1
            while index >= 0 and table[index]:
                self.pool.release(table[index])
                table[index] = GIVEN_BACK
                index -= 1

    def _publish(self, request: Request, end: int) -> None:
        full_pages = min(end, len(request.tokens)) // self._page_size  # Tokens in flight are not known yet.
        if full_pages <= request.published_pages:
            return
        hashes = self._hashes(request, full_pages)
        for index in range(request.published_pages, full_pages):
            for group, table in enumerate(request.page_tables):
                if table[index]:
                    self.pool.publish(table[index], (group, hashes[index]))
        request.published_pages = full_pages

    def _hashes(self, request: Request, pages: int) -> list[bytes]:
        """Chained hashes of at least the first `pages` pages: each covers the salt and all earlier tokens."""
        hashes, size = request.page_hashes, self._page_size
        for index in range(len(hashes), pages):
            parent = hashes[-1] if hashes else hashlib.sha256(b"salt:" + request.cache_salt.encode()).digest()
            hashes.append(hashlib.sha256(parent + request.tokens[index * size : (index + 1) * size].tobytes()).digest())
        return hashes

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self._page_size)
