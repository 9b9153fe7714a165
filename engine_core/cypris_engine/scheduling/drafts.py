"""Adds the drafts that `drafting/` has chosen to a batch, and takes back those that the model rejects."""

from collections import deque

from cypris_engine.cache.kv_cache import KVCache
from cypris_engine.drafting.drafting import Drafting, Grant, Round
from cypris_engine.request import Request
from cypris_engine.scheduling.batch import Batch
from cypris_proto.worker_messages import StepResult


class Drafts:
    def __init__(self, drafting: Drafting, cache: KVCache) -> None:
        self._drafting, self._drafter, self._cache = drafting, drafting.drafter, cache
        self._rounds: deque[Round] = deque()  # One for each step under way.

    def add_to(self, batch: Batch) -> None:
        """Once it has all its other tokens. Drafts take only the pages that are left, so they preempt nobody."""
        step, requests = batch.step, list(batch.requests)
        step.least_lengths = [each.surely_scheduled - count for each, count in zip(requests, step.counts, strict=True)]
        only_decodes = not step.new_rows and max(step.counts) == 1 and all(step.samples)
        round_ = self._drafting.plan(requests, only_decodes, self._behind)
        self._rounds.append(round_)
        for grant in round_.grants:
            self._grant(batch, requests[grant.entry], grant)

    def settle(self, batch: Batch, result: StepResult) -> None:
        """For the oldest step under way, before its tokens are taken in."""
        requests = list(batch.requests)
        self._drafting.settle(self._rounds.popleft(), batch.step, requests, result.tokens)
        for request, drafts, tokens in zip(requests, batch.step.drafts, result.tokens, strict=False):
            if drafts:
                request.settle_drafts(drafts, rejected=1 + drafts - len(tokens))

    def _grant(self, batch: Batch, request: Request, grant: Grant) -> None:
        entry, drafts, behind, reads = grant
        held = len(request.pages.tables[0])
        if drafts and (batch.congested or not self._cache.reserve(request, request.scheduled + drafts)):
            return
        if reads:
            batch.step.catch_up.append((batch.step.rows[entry], behind, reads))
            unread = self._drafter.behind_after(drafts) - drafts - 1 if drafts else behind - reads
            request.drafter.read = request.scheduled - unread
        if drafts:
            batch.add_pages(request, held)
            batch.add_drafts(request, entry, drafts)

    def _behind(self, request: Request) -> int:
        """The known tokens that the drafter must read before it can guess."""
        if not self._drafter.has_cache:
            return 0
        first_unread = max(request.drafter.read, self._cache.first_for_drafter(request) + self._drafter.first_token)
        return max(1, request.scheduled - first_unread)
