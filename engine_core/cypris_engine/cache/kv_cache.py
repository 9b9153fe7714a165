"""Which pages each request holds, and which it can take over from the prefix cache.

Workers run steps in order, and within a layer they write a step's KV before any of it is read. So a
page is published as soon as the step that fills it is scheduled, and is reused as soon as it is
released: whatever is in flight has finished with it by the time that a later step touches it.

Pages are taken only for a request that runs in the step being built, and it holds them until that step is
sent. So every swap has a step to travel with, and no page is evicted before the step that fills it.
"""

from itertools import product, takewhile

from cypris_engine.cache.page_hashes import page_hashes
from cypris_engine.cache.page_pool import PagePool
from cypris_engine.cache.policies import Policies
from cypris_engine.cache.swap_space import SwapSpace
from cypris_engine.request import Request
from cypris_proto.description import LayerGroup, Sizes, widest_group
from cypris_proto.worker_messages import Step

GIVEN_BACK = 0
SWAPPED_OUT = -1  # In a page table only during admission.


class KVCache:
    def __init__(self, sizes: Sizes, layer_groups: list[LayerGroup]) -> None:
        self.swap_space = SwapSpace(sizes.host_pages)
        self.pool = PagePool(sizes.pages, self.swap_space)
        self._page_size = sizes.page_size
        self._policies = Policies(layer_groups, sizes.page_size, sizes.step_tokens, sizes.state_pages)
        self._drafter_group = widest_group(layer_groups)
        self._slid: list[Request] = []  # Those whose windows the step being built moves on to new pages.

    def match(self, request: Request, *, device_only: bool = False) -> int:
        """How many leading tokens need no computing: the longest prefix that every group has pages for."""
        if not self._policies.reuses_prefixes:
            return 0
        limit = request.first_read
        hashes = page_hashes(request, limit // self._page_size, self._page_size)
        policies = self._policies.attention
        cached_since = [0] * len(policies)  # Per group, where the current run of cached pages began.
        swapped = () if device_only else self.swap_space.slot_of
        best = 0
        for index in range(limit // self._page_size):
            end = (index + 1) * self._page_size
            usable = request.cut_at_or_before(end) == end
            for group, policy in enumerate(policies):
                key = group, hashes[index]
                if self.pool.find(key) is None and key not in swapped:
                    cached_since[group] = end
                    if policy.first_needed(limit) < end:  # No longer prefix can do without this page.
                        return best
                usable = usable and cached_since[group] <= policy.first_needed(end)
            if usable:
                best = end
        return best

    def admit(self, request: Request, matched: int) -> bool:
        """Take the pages of the state and the `matched` tokens, if the pool also has room to compute the others."""
        tables = self._tables_of_hit(request, matched)
        hits = [page for table in tables for page in table if page > 0]
        missing = self._policies.most_pages(len(request.tokens), matched) - len(hits)
        if missing + sum(map(self.pool.is_idle, hits)) > self.pool.available:
            return False
        for page in hits:
            self.pool.share(page)
        if any(SWAPPED_OUT in table for table in tables) and not self._restore(request, tables):
            self._release_pages(tables)  # They are now the last to be evicted, so the next step can admit it.
            return False
        pages = request.pages
        pages.tables, pages.published = tables, matched // self._page_size
        pages.state = [self.pool.allocate() for _ in range(self._policies.state_pages)]
        request.drafter.read = self._read_by_drafter(tables[self._drafter_group]) if self.pool.drafted else 0
        return True

    def extend(self, request: Request, end: int) -> bool:
        """Give the request pages up to position `end`, which the step being built computes. False if short."""
        pages = request.pages
        if self._pages_for(end) > len(pages.tables[0]):
            if self._policies.slides:
                self._give_back_unneeded(request)
            if not self.reserve(request, end):
                return False
        self._publish(request, end)
        pages.good_until = len(pages.tables[0]) * self._page_size
        if self._policies.reuses_prefixes:
            pages.good_until = min(pages.good_until, (pages.published + 1) * self._page_size - 1)
        return True

    def reserve(self, request: Request, end: int) -> bool:
        """Like `extend`, for drafts, which follow it. The pages of rejected ones wait for later tokens."""
        tables = request.pages.tables
        if (missing := self._pages_for(end) - len(tables[0])) > 0:
            if self._policies.slides:
                self._slid.append(request)
            if missing * len(tables) > self.pool.available:
                return False
            for table in tables:
                table.extend(self.pool.allocate() for _ in range(missing))
        return True

    def first_for_drafter(self, request: Request) -> int:
        """The earliest position that it may compute, in a step that has given the request one token.

        It looks back half a window, and so never at a page that was given back.
        """
        first = self._policies.attention[self._drafter_group].first_needed(request.scheduled - 1)
        return first and (first + request.scheduled) // 2

    def end_step(self, step: Step) -> None:
        """It is complete, so it gets its swaps, and later ones may have the pages that it is the last to read."""
        while self._slid:
            if (request := self._slid.pop()).pages.tables:
                self._give_back_unneeded(request)
        if step.rows and self.swap_space.total:
            step.swaps = self.swap_space.take_swaps()

    def release(self, request: Request) -> None:
        pages = request.pages
        self._publish(request, request.scheduled)
        if (read := request.drafter.read - request.drafts_in_flight - 1) > 0:
            self.pool.drafted.update(pages.tables[self._drafter_group][: read // self._page_size])
        self._release_pages(pages.tables)
        for page in pages.state:
            self.pool.release(page)
        pages.tables, pages.state, pages.published, pages.good_until = [], [], 0, 0

    def forget(self, request: Request) -> None:
        """Let nobody find the pages that a request has released, in either tier."""
        for key in product(range(len(self._policies.attention)), request.pages.hashes):
            self.pool.forget(key)
            self.swap_space.forget(key)

    def _tables_of_hit(self, request: Request, matched: int) -> list[list[int]]:
        tables = []
        for group, policy in enumerate(self._policies.attention):
            first = policy.first_needed(matched) // self._page_size
            hashes = request.pages.hashes[first : matched // self._page_size]
            tables.append([GIVEN_BACK] * first + [self.pool.find((group, each)) or SWAPPED_OUT for each in hashes])
        return tables

    def _read_by_drafter(self, table: list[int]) -> int:
        """The leading tokens of a hit that the drafter has cached too."""
        read = takewhile(lambda page: page == GIVEN_BACK or page in self.pool.drafted, table)
        return len(list(read)) * self._page_size

    def _restore(self, request: Request, tables: list[list[int]]) -> bool:
        """Give the tables' swapped-out entries pages. False if the step being built is still to save one of them."""
        keys = {
            (group, request.pages.hashes[index]): index
            for index in reversed(range(len(tables[0])))  # Last pages first, as on release.
            for group, table in enumerate(tables)
            if table[index] == SWAPPED_OUT
        }
        if not self.swap_space.reserve(list(keys)):
            return False
        if not request.times.admitted:
            cached = min(len(tables[0]) * self._page_size, request.prompt_len)
            request.pages.restored_tokens = max(0, cached - self.match(request, device_only=True))
        for key, index in keys.items():
            page = tables[key[0]][index] = self.pool.allocate()
            self.swap_space.restore(page, key)
            self.pool.publish(page, key)
        return True

    def _release_pages(self, tables: list[list[int]]) -> None:
        # Last pages first: both tiers then evict them before the prefix that they are useless without.
        for pages in reversed(list(zip(*tables, strict=True))):
            for page in pages:
                if page > 0:
                    self.pool.release(page)

    def _give_back_unneeded(self, request: Request) -> None:
        for policy, table in zip(self._policies.attention, request.pages.tables, strict=True):
            index = policy.first_needed(request.surely_scheduled) // self._page_size - 1
            while index >= 0 and table[index]:
                self.pool.release(table[index])
                table[index] = GIVEN_BACK
                index -= 1

    def _publish(self, request: Request, end: int) -> None:
        full_pages = min(end, len(request.tokens)) // self._page_size  # Tokens in flight are not known yet.
        if full_pages <= request.pages.published or not self._policies.reuses_prefixes:
            return
        hashes = page_hashes(request, full_pages, self._page_size)
        for index in range(request.pages.published, full_pages):
            for group, table in enumerate(request.pages.tables):
                if table[index]:
                    self.pool.publish(table[index], (group, hashes[index]))
        request.pages.published = full_pages

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self._page_size)
