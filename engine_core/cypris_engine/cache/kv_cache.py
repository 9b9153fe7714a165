"""Which pages each request holds, and which it can take over from the prefix cache.

Workers run steps in order, and within a layer they write a step's KV before any of it is read. So a
page is published as soon as the step that fills it is scheduled, and is reused as soon as it is
released: whatever is in flight has finished with it by the time that a later step touches it.

Pages are taken only for a request that runs in the step being built, and it holds them until that step is
sent. So every swap has a step to travel with, and no page is evicted before the step that fills it.
"""

import hashlib
from itertools import product, takewhile

from cypris_engine.cache.page_pool import PagePool
from cypris_engine.cache.policies import Policies
from cypris_engine.cache.swap_space import SwapSpace
from cypris_engine.request import Request
from cypris_proto.description import LayerGroup, Sizes, widest_group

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
        hashes = self._hashes(request, limit // self._page_size)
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
        hit_pages = matched // self._page_size
        tables = []
        for group, policy in enumerate(self._policies.attention):
            first = policy.first_needed(matched) // self._page_size
            found = [self.pool.find((group, digest)) or SWAPPED_OUT for digest in request.page_hashes[first:hit_pages]]
            tables.append([GIVEN_BACK] * first + found)
        hits = [page for table in tables for page in table if page > 0]
        swapped_out = sum(table.count(SWAPPED_OUT) for table in tables)
        missing = self._policies.most_pages(len(request.tokens), matched) - len(hits)
        if missing + sum(map(self.pool.is_idle, hits)) > self.pool.available:
            return False
        for page in hits:
            self.pool.share(page)
        if swapped_out and not self._restore(request, tables):
            self._release_pages(tables)  # They are now the last to be evicted, so the next step can admit it.
            return False
        request.page_tables, request.published_pages, request.scheduled = tables, hit_pages, matched
        request.state_pages = [self.pool.allocate() for _ in range(self._policies.state_pages)]
        if self.pool.drafted:
            read = takewhile(lambda page: page == GIVEN_BACK or page in self.pool.drafted, tables[self._drafter_group])
            request.drafter_read = len(list(read)) * self._page_size
        return True

    def extend(self, request: Request, end: int) -> bool:
        """Give the request pages up to position `end`, which the step being built computes. False if short."""
        if self._pages_for(end) > len(request.page_tables[0]):
            if self._policies.slides:
                self._give_back_unneeded(request)
            if not self.reserve(request, end):
                return False
        self._publish(request, end)
        return True

    def reserve(self, request: Request, end: int) -> bool:
        """Like `extend`, for drafts, which follow it. The pages of rejected ones wait for later tokens."""
        tables = request.page_tables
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

    def end_step(self) -> None:
        """The step being built is complete, so later ones may have the pages that it is the last to read."""
        while self._slid:
            if (request := self._slid.pop()).page_tables:
                self._give_back_unneeded(request)

    def release(self, request: Request) -> None:
        self._publish(request, request.scheduled)
        if (read := request.drafter_read - request.doubtful - 1) > 0:
            self.pool.drafted.update(request.page_tables[self._drafter_group][: read // self._page_size])
        request.drafter_read, request.catching_up = 0, False
        self._release_pages(request.page_tables)
        for page in request.state_pages:
            self.pool.release(page)
        request.page_tables, request.state_pages, request.published_pages, request.scheduled = [], [], 0, 0

    def forget(self, request: Request) -> None:
        """Let nobody find the pages that a request has released, in either tier."""
        for key in product(range(len(self._policies.attention)), request.page_hashes):
            self.pool.forget(key)
            self.swap_space.forget(key)

    def _restore(self, request: Request, tables: list[list[int]]) -> bool:
        """Give the tables' swapped-out entries pages. False if the step being built is still to save one of them."""
        places = product(reversed(range(len(tables[0]))), range(len(tables)))  # Last pages first, as on release.
        keys = {
            (group, request.page_hashes[index]): index for index, group in places if tables[group][index] == SWAPPED_OUT
        }
        if not self.swap_space.reserve(list(keys)):
            return False
        if not request.admitted_at:
            cached = min(len(tables[0]) * self._page_size, request.prompt_len)
            request.restored_tokens = max(0, cached - self.match(request, device_only=True))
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
        for policy, table in zip(self._policies.attention, request.page_tables, strict=True):
            index = policy.first_needed(request.surely_scheduled) // self._page_size - 1
            while index >= 0 and table[index]:
                self.pool.release(table[index])
                table[index] = GIVEN_BACK
                index -= 1

    def _publish(self, request: Request, end: int) -> None:
        full_pages = min(end, len(request.tokens)) // self._page_size  # Tokens in flight are not known yet.
        if full_pages <= request.published_pages or not self._policies.reuses_prefixes:
            return
        hashes = self._hashes(request, full_pages)
        for index in range(request.published_pages, full_pages):
            for group, table in enumerate(request.page_tables):
                if table[index]:
                    self.pool.publish(table[index], (group, hashes[index]))
        request.published_pages = full_pages

    def _hashes(self, request: Request, pages: int) -> list[bytes]:
        """Chained hashes of at least the first `pages` pages: each covers all that its KV depends on."""
        hashes, size = request.page_hashes, self._page_size
        for index in range(len(hashes), pages):
            parent = hashes[-1] if hashes else _root_hash(request)
            start, end = index * size, (index + 1) * size
            content = request.tokens[start:end].tobytes() + _beyond_tokens(request, start, end)
            hashes.append(hashlib.sha256(parent + content).digest())
        return hashes

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self._page_size)


def _beyond_tokens(request: Request, start: int, end: int) -> bytes:
    """The images that begin in a page, and all that the spans which begin there see ahead."""
    if not request.images and not request.whole_spans:
        return b""
    spans = [(first, last, request.tokens[first:last]) for first, last in request.whole_spans if start <= first < end]
    seen = max([end, *(last for _, last, _ in spans)])
    images = [use for use in request.images if start <= use.start < seen]
    return repr((spans, images)).encode() if spans or images else b""


def _root_hash(request: Request) -> bytes:
    adapter = f"adapter:{request.adapter.description.digest}:" if request.adapter else ""
    return hashlib.sha256(f"{adapter}salt:{request.cache_salt}".encode()).digest()
