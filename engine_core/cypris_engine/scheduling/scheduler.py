"""Decides how many tokens each request computes in each step, under one token budget.

A step is planned while those before it still run, from counts alone. A stop is therefore seen late, and
the surplus tokens are dropped.
"""

import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice

from cypris_engine.adapters.slots import AdapterSlots
from cypris_engine.cache.kv_cache import KVCache
from cypris_engine.drafting.drafting import Drafting, Round
from cypris_engine.request import Request
from cypris_engine.scheduling.feature_cache import FeatureCache
from cypris_engine.scheduling.pipeline import OneStage, Pipeline
from cypris_engine.scheduling.results import take_result
from cypris_proto.description import Sizes
from cypris_proto.engine_messages import Output
from cypris_proto.images import ImageInterface
from cypris_proto.worker_messages import Step, StepResult

OVERTAKING_DEPTH = 16  # How far down the queue a step looks for short prompts.
MOST_OVERTAKERS = 16  # Of a request that waits for pages, which each of them takes from it.


@dataclass
class _Plan:
    budget: int
    step: Step = field(default_factory=Step)
    requests: dict[Request, None] = field(default_factory=dict)  # In the order of step.rows.
    congested: bool = False  # A running request did not get what it needs, so none is admitted.
    round: Round | None = None  # With speculation.


class Scheduler:
    def __init__(
        self,
        sizes: Sizes,
        cache: KVCache,
        slots: AdapterSlots | None = None,
        drafting: Drafting | None = None,
        images: ImageInterface | None = None,
    ) -> None:
        self.cache, self._slots, self._drafting = cache, slots, drafting
        self.features = FeatureCache(images.feature_room(sizes.step_tokens) if images else 0, sizes.step_tokens)
        self.waiting: dict[Request, None] = {}  # Both are ordered sets, oldest first.
        self.running: dict[Request, None] = {}
        self.preemptions = 0
        self._step_tokens = sizes.step_tokens
        self._free_rows = list(reversed(range(sizes.rows)))
        self._under_way: deque[_Plan] = deque()
        self._pipeline = Pipeline(sizes.stages) if sizes.stages > 1 else OneStage()

    @property
    def under_way(self) -> tuple[int, int]:
        """The steps that have no result yet, and their tokens. Those that run at once, in a pipeline, count as one."""
        steps = len(self._under_way) - self._pipeline.running_alongside()
        return steps, sum(self._step_tokens - plan.budget for plan in self._under_way)

    def add(self, request: Request) -> None:
        self.waiting[request] = None

    def remove(self, request: Request, *, reusable: bool = True) -> None:
        """End a request at any stage. What steps under way produce for it is dropped."""
        request.finished = True
        if request.row is None:
            del self.waiting[request]
        else:
            self._vacate(request)
        if not reusable:
            self.cache.forget(request)
            self.features.forget(request)

    def preempt(self, request: Request) -> None:
        self._vacate(request)
        self.waiting = {request: None, **self.waiting}
        self.preemptions += 1

    def schedule(self) -> Step | None:
        """Plan the next step: single tokens first, so that live streams never wait behind a prompt."""
        plan = _Plan(self._step_tokens)
        decoding, longer = [], []
        for request in self.running:
            wanted = request.wanted
            if wanted > 1:
                longer.append(request)
            elif wanted:
                decoding.append(request)
        for request in self._pipeline.turns(decoding, plan.requests):
            self._grant(plan, request, 1)
        self._grant_prompts(plan, longer)
        if not plan.requests:
            for request in self._pipeline.turns(decoding, plan.requests, wait=True):
                self._grant(plan, request, 1)
        if self._drafting and plan.requests:
            self._grant_drafts(plan, self._drafting)
        self.cache.end_step()
        self.features.end_step()
        if not plan.requests:
            return None
        if self.cache.swap_space.total:
            plan.step.swaps = self.cache.swap_space.take_swaps()
        self._pipeline.enter(plan.requests, plan.step.samples)
        self._under_way.append(plan)
        return plan.step

    def update(self, result: StepResult) -> list[tuple[Request, Output]]:
        """Apply the result of the oldest step under way."""
        plan = self._under_way.popleft()
        self._pipeline.leave()
        if self._drafting and plan.round:
            self._drafting.settle(plan.round, plan.step, list(plan.requests), result.tokens)
        for request, drafts, tokens in zip(plan.requests, plan.step.drafts, result.tokens, strict=False):
            if drafts:
                request.settle_drafts(drafts, rejected=1 + drafts - len(tokens))
        outputs = []
        for index, request in enumerate(plan.requests):
            request.in_flight -= plan.step.samples[index]
            if request.finished:
                continue
            output = take_result(request, result, index)
            if output.finish:
                self.remove(request, reusable=output.finish != "error")
            if output.tokens or output.finish or output.prompt_scores:
                outputs.append((request, output))
        return outputs

    def _grant_prompts(self, plan: _Plan, begun: list[Request]) -> None:
        if sum(request.wanted for request in begun) >= plan.budget and not any(each.is_stalled for each in begun):
            self._admit_short_prompts(plan, OVERTAKING_DEPTH)
        for request in begun:
            self._grant(plan, request, request.wanted)
        while (first := next(self._admissible(plan), None)) and self._admit(plan, first):
            pass
        if first and not first.in_flight:  # It lacks pages, which a short prompt may not.
            first.overtaken += self._admit_short_prompts(plan, MOST_OVERTAKERS - first.overtaken)

    def _grant(self, plan: _Plan, request: Request, wanted: int) -> None:
        if request.row is None or not plan.budget:  # It was preempted earlier in this step, or must sit it out.
            return
        end = self._chunk_end(request, request.scheduled, min(wanted, plan.budget))
        request.is_stalled = end == request.scheduled
        if request.is_stalled:
            plan.congested = True
            return
        held = len(request.page_tables[0])
        while not self.cache.extend(request, end):
            plan.congested = True
            if not self._preempt_younger_than(request, plan):
                return
        if len(request.page_tables[0]) > held:
            _send_pages(plan.step, request, request.row, held)
        if request.images:
            self.features.claim(request, request.scheduled, end, plan.step)
        count = end - request.scheduled
        samples = count == wanted and not request.pool
        request.scheduled = end
        request.in_flight += samples
        plan.budget -= count
        plan.requests[request] = None
        plan.step.rows.append(request.row)
        plan.step.counts.append(count)
        plan.step.samples.append(samples)

    def _chunk_end(self, request: Request, start: int, most: int) -> int:
        end = self.features.reach(request, start, start + most) if request.images else start + most
        return request.cut_at_or_before(end)

    def _grant_drafts(self, plan: _Plan, drafting: Drafting) -> None:
        """They take only what is left, so they preempt nobody."""
        step, requests, drafter = plan.step, list(plan.requests), drafting.drafter
        step.least_lengths = [each.surely_scheduled - count for each, count in zip(requests, step.counts, strict=True)]

        def behind(request: Request) -> int:
            unread = max(request.drafter_read, self.cache.first_for_drafter(request) + drafter.first_token)
            return max(1, request.scheduled - unread) if drafter.has_cache else 0

        decodes = not step.new_rows and max(step.counts) == 1 and all(step.samples)
        plan.round = drafting.plan(requests, decodes, behind)
        for entry, drafts, gap, reads in plan.round.grants:
            request, held = requests[entry], len(requests[entry].page_tables[0])
            if drafts and (plan.congested or not self.cache.reserve(request, request.scheduled + drafts)):
                continue
            if reads:
                step.catch_up.append((step.rows[entry], gap, reads))
                unread = drafter.behind_after(drafts) - drafts - 1 if drafts else gap - reads
                request.drafter_read = request.scheduled - unread
            if drafts:
                _send_pages(step, request, step.rows[entry], held)
                request.add_drafts(drafts)
                plan.budget -= drafts
                step.counts[entry] += drafts
                step.drafts = step.drafts or [0] * len(requests)
                step.drafts[entry] = drafts

    def _admit(self, plan: _Plan, request: Request, most_tokens: int | None = None) -> bool:
        # A preempted request comes back only when its last sampled token is known.
        if request.in_flight:
            return False
        matched = self.cache.match(request)
        if most_tokens is not None and len(request.tokens) - matched > most_tokens:
            return False
        if self._chunk_end(request, matched, plan.budget) == matched or not self.cache.admit(request, matched):
            return False
        del self.waiting[request]
        self.running[request] = None
        request.row = self._free_rows.pop()
        if self._slots:
            self._slots.take(request, plan.step)
        if not request.admitted_at:
            request.admitted_at = time.monotonic()
            request.cached_tokens = max(0, min(matched, request.prompt_len) - request.virtual_tokens)
        plan.step.new_rows.append(request.as_new_row(request.row, matched))
        _send_pages(plan.step, request, request.row, 0)
        plan.step.new_pages += [(len(request.page_tables), request.row, *at) for at in enumerate(request.state_pages)]
        self._grant(plan, request, request.wanted)
        return True

    def _admit_short_prompts(self, plan: _Plan, most: int) -> int:
        """Prompts that end within half of the budget overtake long ones, which keep the other half."""
        kept, admitted = plan.budget - plan.budget // 2, 0
        for request in list(islice(self._admissible(plan), OVERTAKING_DEPTH)):
            if admitted < most and (not admitted or request in islice(self._admissible(plan), OVERTAKING_DEPTH)):
                admitted += self._admit(plan, request, most_tokens=plan.budget - kept)
        return admitted

    def _admissible(self, plan: _Plan) -> Iterator[Request]:
        """It holds until the next admission."""
        if not plan.budget or not self._free_rows or plan.congested:
            return iter(())
        return self._slots.admissible(self.waiting) if self._slots else iter(self.waiting)

    def _preempt_younger_than(self, request: Request, plan: _Plan) -> bool:
        """Send the youngest request outside this step back to the queue. The oldest can thus always finish."""
        victim = next(other for other in reversed(self.running) if other is request or other not in plan.requests)
        if victim is request:
            return False
        self.preempt(victim)
        return True

    def _vacate(self, request: Request) -> None:
        assert request.row is not None
        del self.running[request]
        self._free_rows.append(request.row)
        request.row = None
        self.cache.release(request)
        if self._slots:
            self._slots.give_back(request)


def _send_pages(step: Step, request: Request, row: int, first: int) -> None:
    for group, table in enumerate(request.page_tables):
        step.new_pages.extend((group, row, index, table[index]) for index in range(first, len(table)))
