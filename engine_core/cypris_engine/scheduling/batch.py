"""A step and the requests that run in it, from when the scheduler begins to fill it until its result has come."""

from collections.abc import Collection

from cypris_engine.request import Request
from cypris_proto.worker_messages import Step


class Batch:
    """Invariant: `requests` has the order of `step.rows`. A request's place in it is its entry."""

    def __init__(self, budget: int, only: Request | None = None) -> None:
        self.step = Step()
        self.requests: dict[Request, None] = {}  # An ordered set.
        self.budget = budget  # The tokens that are left.
        self.congested = False  # A running request did not get what it needs, so none is admitted.
        self._only = only

    def eligible(self, requests: Collection[Request]) -> Collection[Request]:
        """Those that may run in it."""
        if self._only is None:
            return requests
        return [self._only] if self._only in requests else []

    def add_row(self, request: Request) -> None:
        """For one that has just been given a row, and the pages of its cache hit and its recurrent state."""
        assert request.row is not None
        self.step.new_rows.append(request.as_new_row(request.row))
        self.add_pages(request, 0)
        state_group = len(request.pages.tables)
        self.step.new_pages += [(state_group, request.row, i, page) for i, page in enumerate(request.pages.state)]

    def add_pages(self, request: Request, first: int) -> None:
        """Its tables' entries from that index on."""
        assert request.row is not None
        for group, table in enumerate(request.pages.tables):
            self.step.new_pages += [(group, request.row, index, table[index]) for index in range(first, len(table))]

    def add_tokens(self, request: Request, count: int, samples: bool = True) -> None:
        """Once for a request, which must have their pages."""
        assert request.row is not None
        request.scheduled += count
        request.in_flight += samples
        self.budget -= count
        self.requests[request] = None
        step = self.step
        step.rows.append(request.row)
        step.counts.append(count)
        step.samples.append(samples)

    def add_drafts(self, request: Request, entry: int, drafts: int) -> None:
        """Behind its single token."""
        request.add_drafts(drafts)
        self.budget -= drafts
        self.step.counts[entry] += drafts
        self.step.drafts = self.step.drafts or [0] * len(self.requests)
        self.step.drafts[entry] = drafts
