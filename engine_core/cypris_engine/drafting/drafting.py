"""Which requests get drafts in a step, and how many. Any choice gives the same tokens, so only time is at stake.

Drafts that measured acceptance and measured step times speak for are always made. Three things are bets: a step of a
shape whose time is unknown, a probe of requests whose drafts have failed, and having a drafter read a context. They are
made one at a time, and only while an account is in credit. It gains the time that drafts save and a small share of all
time, and pays for the time that they waste.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from cypris_engine.drafting.acceptance import Acceptance
from cypris_engine.drafting.choice import Choice, choose
from cypris_engine.drafting.costs import LoadCosts, Shape, StepCosts
from cypris_engine.request import Request
from cypris_proto.config import SpeculationConfig
from cypris_proto.description import DrafterDescription, ModelDescription, Sizes
from cypris_proto.worker_messages import Step

ALLOWANCE = 0.0125  # Of all time, for bets that fail.
MOST_CREDIT = 1  # Plain steps. What one workload has gained, the next cannot lose.
OVERDRAFT = 3  # Plain steps, for timing a shape: without its time, a context that was read is of no use.
HOPEFUL_CHANCE, PROBE_DRAFTS = 0.9, 2
SHORT_GAP = 32  # Tokens that a drafter catches up with in about the time of one pass.
EXPECTED_OUTPUT = 256  # Tokens, of a request that may write more.


@dataclass
class Tally:
    verifications: int = 0  # Of one request's drafts in one step.
    drafted: int = 0
    accepted: int = 0

    @property
    def emitted(self) -> int:
        """The accepted ones, and the token that follows them in each verification."""
        return self.accepted + self.verifications


class Grant(NamedTuple):
    entry: int
    drafts: int
    behind: int  # Known tokens that the drafter has yet to read,
    reads: int  # and how many of them it reads in this step. All, if there are drafts.


@dataclass
class Round:
    """What was decided for a step."""

    sent_at: float
    grants: list[Grant] = field(default_factory=list)
    decodes: bool = False  # Whether it has nothing but single tokens and their drafts.
    is_bet: bool = False


class Drafting:
    def __init__(
        self,
        options: SpeculationConfig,
        drafter: DrafterDescription,
        sizes: Sizes,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.drafter, self.tally = drafter, Tally()
        self._options, self._sizes, self._clock = options, sizes, clock
        self._acceptance, self._costs = Acceptance(), StepCosts(drafter.relative_size)
        self._credit = 0.0  # Seconds.
        self._has_open_bet, self._seconds_since_bet = False, 0.0
        self._last_result_at = 0.0

    def plan(self, requests: list[Request], decodes: bool, behind: Callable[[Request], int]) -> Round:
        """For a step that has given each of the requests its tokens."""
        round_ = Round(self._clock(), decodes=decodes)
        too_many = min(self._options.speculative_disable_by_batch_size or self._sizes.lines, self._sizes.lines)
        if decodes and len(requests) < too_many:
            costs = self._costs.at(len(requests))
            if self._options.fixed_draft_length or not costs.wants_plain_step():
                round_.grants, round_.is_bet = self._decide(requests, behind, costs)
            costs.count_step(plain=not round_.grants, in_credit=self._credit > 0)
        self._has_open_bet |= round_.is_bet
        return round_

    def settle(self, round_: Round, step: Step, requests: list[Request], tokens: list[list[int]]) -> None:
        """As soon as the step's result has come."""
        now = self._clock()
        seconds = now - max(self._last_result_at, round_.sent_at)
        self._last_result_at = now
        self._has_open_bet &= not round_.is_bet
        for request, drafts, own in zip(requests, step.drafts, tokens, strict=False):
            if drafts and not request.finished:
                self._record_verification(request, drafts, len(own) - 1)
        self._credit += ALLOWANCE * seconds
        self._seconds_since_bet = 0 if round_.is_bet else self._seconds_since_bet + seconds
        if round_.decodes:
            self._settle_time(step, sum(map(len, tokens)), seconds)
        else:
            self._costs.record_prompts(sum(step.counts), seconds)

    def _settle_time(self, step: Step, tokens: int, seconds: float) -> None:
        requests = len(step.rows)
        costs = self._costs.at(requests)
        if not (step.drafts or step.catch_up):
            costs.record_plain(seconds)
        elif costs.plain_seconds:
            if step.drafts and all(count <= SHORT_GAP for _, _, count in step.catch_up):
                shape = Shape.of(max(step.drafts), sum(map(bool, step.drafts)), requests)
                seconds = costs.record_drafted(shape, seconds)
            read, drafts = sum(count for _, _, count in step.catch_up), max(step.drafts, default=0)
            seconds = min(seconds, self._costs.most_seconds(read, drafts, costs.plain_seconds))
            self._credit += costs.plain_seconds * tokens / requests - seconds
        self._credit = min(self._credit, MOST_CREDIT * costs.plain_seconds)

    def _decide(
        self, requests: list[Request], behind: Callable[[Request], int], costs: LoadCosts
    ) -> tuple[list[Grant], bool]:
        """The grants, and whether they are a bet."""
        chances = self._acceptance.chances([request.drafter.evidence for request in requests])
        able = [entry for entry, request in enumerate(requests) if self._most_drafts(request) > 0]
        gaps = {entry: behind(requests[entry]) for entry in sorted(able, key=chances.__getitem__, reverse=True)}
        if self._options.fixed_draft_length:
            return self._grants(requests, gaps, Choice(self._sizes.drafts, len(gaps))), False

        def best(chances: list[float], *, may_try: bool) -> Choice:
            room = self._sizes.lines - len(requests)
            return choose(chances, len(requests), room, self._sizes.drafts, costs, may_try=may_try)

        # A long context is read only if that should pay: by the drafts that were measured, or by those to hope for.
        may_bet = self._credit > 0 and not self._has_open_bet
        promise = best([HOPEFUL_CHANCE] * len(gaps), may_try=True) if may_bet else Choice()
        unread = {entry for entry, gap in gaps.items() if gap > SHORT_GAP and not requests[entry].drafter.catching_up}
        proven = best([chances[entry] for entry in gaps], may_try=False) if may_bet and unread else Choice()
        for entry in unread:
            if not self._may_read(requests[entry], gaps[entry], costs.plain_seconds / len(requests), proven, promise):
                del gaps[entry]

        may_try = self._credit > -OVERDRAFT * costs.plain_seconds and not self._has_open_bet
        choice = best([chances[entry] for entry in gaps], may_try=may_try)
        is_known = Shape.of(choice.drafts, choice.takers, len(requests)) in costs.extras
        if not choice.drafts:  # None pay, so it probes whether that has changed.
            choice = Choice(min(promise.drafts, PROBE_DRAFTS), promise.takers)
        grants = self._grants(requests, gaps, choice)
        return grants, any(not is_known or grant.entry in unread for grant in grants)

    def _grants(self, requests: list[Request], gaps: dict[int, int], choice: Choice) -> list[Grant]:
        """`gaps` has the entries that may take drafts, the likeliest first."""
        grants, room, readable = [], self._sizes.lines - len(requests), self._sizes.step_tokens
        for entry, gap in islice(gaps.items(), choice.takers):
            reads = min(gap, readable)
            requests[entry].drafter.catching_up = reads < gap
            drafts = min(choice.drafts, self._most_drafts(requests[entry]), room) if reads == gap else 0
            if drafts or 0 < reads < gap:
                grants.append(Grant(entry, drafts, gap, reads))
            room, readable = room - drafts, readable - reads
        return grants

    def _most_drafts(self, request: Request) -> int:
        """Mirostat's state after a draft would depend on whether that is accepted."""
        if request.sampling.mirostat or request.scores_prompt:
            return 0
        return min(request.max_len, self.drafter.longest_length) - len(request.tokens) - request.in_flight

    def _may_read(self, request: Request, gap: int, token_seconds: float, proven: Choice, promise: Choice) -> bool:
        """Whether drafts should save the request more time than the drafter takes to read its context.

        On hope alone, the allowance must also cover that by the request's end, so that short workloads lose little.
        """
        cost = self._costs.catch_up_seconds(gap)
        seconds = min(self._most_drafts(request), EXPECTED_OUTPUT) * token_seconds
        is_covered = cost < ALLOWANCE * (self._seconds_since_bet + seconds)
        choices = (proven, promise) if is_covered else (proven,)
        return any(choice.drafts and seconds * (1 - 1 / choice.speedup) > cost for choice in choices)

    def _record_verification(self, request: Request, drafts: int, accepted: int) -> None:
        self._acceptance.record(request.drafter.evidence, drafts, accepted)
        self.tally.verifications += 1
        self.tally.drafted += drafts
        self.tally.accepted += accepted


def drafting_for(options: SpeculationConfig, description: ModelDescription, sizes: Sizes) -> Drafting | None:
    return Drafting(options, description.drafter, sizes) if description.drafter else None
