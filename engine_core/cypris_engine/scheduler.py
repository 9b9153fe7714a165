"""Decides how many tokens each request computes in each step, under one token budget.

A step is planned while those before it still run, from counts alone. A stop is therefore seen late, and
the surplus tokens are dropped.
"""

import math
import time
from collections import deque
from dataclasses import dataclass, field
from itertools import islice

from msgspec.structs import replace

from cypris_engine.grammars import failed_by_grammar
from cypris_engine.kv_cache import KVCache
from cypris_engine.pipeline import OneStage, Pipeline
from cypris_engine.request import Request
from cypris_proto.description import Sizes
from cypris_proto.engine_messages import Output
from cypris_proto.sampling import INVALID_TOKEN
from cypris_proto.worker_messages import NewRow, PromptScores, Step, StepResult

OVERTAKING_DEPTH = 16  # How far down the queue a step looks for short prompts.
MOST_OVERTAKERS = 16  # Of a request that waits for pages, which each of them takes from it.
NOT_FINITE = "the model's logits were not finite; with float16, try --dtype bfloat16"
ALL_BANNED = f"the request's bans and allowed tokens left no token to pick, or {NOT_FINITE}"


@dataclass
class _Plan:
    budget: int
    step: Step = field(default_factory=Step)
    requests: dict[Request, None] = field(default_factory=dict)  # In the order of step.rows.
    congested: bool = False  # A running request did not get what it needs, so none is admitted.


class Scheduler:
    def __init__(self, sizes: Sizes, cache: KVCache) -> None:
        self.cache = cache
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
        self.cache.end_step()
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
        outputs = []
        for index, request in enumerate(plan.requests):
            request.in_flight -= plan.step.samples[index]
            if request.finished:
                continue
            output = Output(request.id, [], request.cached_tokens)
            if index in result.prompt_scores:
                _take_prompt_scores(request, result.prompt_scores[index], output)
            for token in result.tokens[index]:
                if not output.finish:
                    _take_token(request, token, output)
            if output.finish:
                if index in result.faults:
                    failed_by_grammar(output, result.faults[index])
                self.remove(request, reusable=output.finish != "error")
            if index in result.scores:
                output.scores = result.scores[index][: len(output.tokens)]
            if index in result.mirostat_mus and output.tokens:
                output.mirostat_mus = result.mirostat_mus[index][: len(output.tokens)]
                request.keep_mu(output.mirostat_mus[-1])
            if output.tokens or output.finish or output.prompt_scores:
                outputs.append((request, output))
        return outputs

    def _grant_prompts(self, plan: _Plan, begun: list[Request]) -> None:
        if sum(request.wanted for request in begun) >= plan.budget:
            self._admit_short_prompts(plan, OVERTAKING_DEPTH)
        for request in begun:
            self._grant(plan, request, request.wanted)
        while (first := next(iter(self.waiting), None)) and self._admit(plan, first):
            pass
        if first and not first.in_flight and self._has_room(plan):  # It lacks pages, which a short prompt may not.
            first.overtaken += self._admit_short_prompts(plan, MOST_OVERTAKERS - first.overtaken)

    def _grant(self, plan: _Plan, request: Request, wanted: int) -> None:
        if request.row is None or not plan.budget:  # It was preempted earlier in this step, or must sit it out.
            return
        end = request.cut_at_or_before(request.scheduled + min(wanted, plan.budget))
        if end == request.scheduled:
            plan.congested = True
            return
        held = len(request.page_tables[0])
        while not self.cache.extend(request, end):
            plan.congested = True
            if not self._preempt_younger_than(request, plan):
                return
        if len(request.page_tables[0]) > held:
            _send_pages(plan.step, request, request.row, held)
        count = end - request.scheduled
        request.scheduled = end
        request.in_flight += count == wanted
        plan.budget -= count
        plan.requests[request] = None
        plan.step.rows.append(request.row)
        plan.step.counts.append(count)
        plan.step.samples.append(count == wanted)

    def _admit(self, plan: _Plan, request: Request, most_tokens: int | None = None) -> bool:
        # A preempted request comes back only when its last sampled token is known.
        if not self._has_room(plan) or request.in_flight:
            return False
        matched = self.cache.match(request)
        if most_tokens is not None and len(request.tokens) - matched > most_tokens:
            return False
        if request.cut_at_or_before(matched + plan.budget) == matched or not self.cache.admit(request, matched):
            return False
        del self.waiting[request]
        self.running[request] = None
        request.row = self._free_rows.pop()
        if not request.admitted_at:
            request.admitted_at, request.cached_tokens = time.monotonic(), min(matched, request.prompt_len)
        sampling = request.sampling if request.scores_prompt else replace(request.sampling, prompt_logprobs=None)
        plan.step.new_rows.append(NewRow(request.row, request.tokens.tobytes(), request.prompt_len, matched, sampling))
        _send_pages(plan.step, request, request.row, 0)
        plan.step.new_pages += [(len(request.page_tables), request.row, *at) for at in enumerate(request.state_pages)]
        self._grant(plan, request, request.wanted)
        return True

    def _admit_short_prompts(self, plan: _Plan, most: int) -> int:
        """Prompts that end within half of the budget overtake long ones, which keep the other half."""
        kept, admitted = plan.budget - plan.budget // 2, 0
        for request in list(islice(self.waiting, OVERTAKING_DEPTH)):
            admitted += admitted < most and self._admit(plan, request, most_tokens=plan.budget - kept)
        return admitted

    def _has_room(self, plan: _Plan) -> bool:
        return bool(plan.budget and self._free_rows and not plan.congested)

    def _preempt_younger_than(self, request: Request, plan: _Plan) -> bool:
        """Send the youngest request outside this step back to the queue. The oldest can thus always finish."""
        victim = next(other for other in reversed(self.running) if other is request or other not in plan.requests)
        if victim is request:
            return False
        self._vacate(victim)
        self.waiting = {victim: None, **self.waiting}
        self.preemptions += 1
        return True

    def _vacate(self, request: Request) -> None:
        assert request.row is not None
        del self.running[request]
        self._free_rows.append(request.row)
        request.row = None
        self.cache.release(request)


def _send_pages(step: Step, request: Request, row: int, first: int) -> None:
    for group, table in enumerate(request.page_tables):
        step.new_pages.extend((group, row, index, table[index]) for index in range(first, len(table)))


def _take_token(request: Request, token: int, output: Output) -> None:
    if token == INVALID_TOKEN:
        sampling = request.sampling
        has_bans = sampling.allowed_tokens is not None or sampling.banned_tokens or sampling.bans
        output.finish, output.error = "error", ALL_BANNED if has_bans else NOT_FINITE
        return
    if len(request.tokens) < request.max_len:  # A request that only scores its prompt wants no token.
        request.tokens.append(token)
        output.tokens.append(token)
        if token in request.stop_tokens:
            output.finish = "stop"
            return
    if len(request.tokens) >= request.max_len:
        output.finish = "length"


def _take_prompt_scores(request: Request, scored: PromptScores, output: Output) -> None:
    """After a preemption some positions are scored again; each is reported once."""
    output.prompt_scores = scored.scores[request.next_scored - scored.first :]
    request.next_scored += len(output.prompt_scores)
    if any(math.isnan(score.logprob) for score in output.prompt_scores):
        output.finish, output.error = "error", NOT_FINITE
