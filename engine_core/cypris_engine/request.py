"""A request as the scheduler sees it: a few lengths, a row and its pages."""

import time
from array import array
from collections.abc import Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from cypris_engine.drafting.acceptance import Evidence
from cypris_proto.adapters import NO_ADAPTER, Adapter
from cypris_proto.engine_messages import TokenRequest
from cypris_proto.images import Image
from cypris_proto.worker_messages import NewRow


@dataclass(slots=True)
class Pages:
    """A request's part of the KV cache. Only `KVCache` changes it."""

    tables: list[list[int]] = field(default_factory=list)  # Per group of attention layers. 0 is a page given back.
    state: list[int] = field(default_factory=list)  # The recurrent group's table.
    hashes: list[bytes] = field(default_factory=list)  # Of its leading pages. They outlast a preemption.
    published: int = 0  # Leading pages that others can find.
    good_until: int = 0  # Computing up to this position takes no new page, and leaves none to publish.
    restored_tokens: int = 0  # What its first admission owed to the swap space.


@dataclass(slots=True)
class DrafterState:
    evidence: Evidence = field(default_factory=Evidence)
    read: int = 0  # Leading tokens that are in the drafter's cache once the steps under way have run.
    catching_up: bool = False  # The drafter has begun to read a context that takes it several steps.


@dataclass(slots=True)
class Times:
    """On the monotonic clock; 0 until it has happened."""

    arrived: float
    admitted: float = 0.0  # The first time.
    first_token: float = 0.0
    last_token: float = 0.0


class Request:
    """Invariant: scheduled <= len(tokens) + in_flight. The difference is the work that a step may take.

    Lengths count the drafts under way as accepted, and are corrected when a result comes.
    """

    def __init__(
        self, frontend: bytes, spec: TokenRequest, adapter: Adapter | None = None, held: Mapping[bytes, Image] = {}
    ) -> None:
        virtual = adapter.description.virtual_tokens if adapter else 0  # They lead the prompt, and shift all positions.
        self.frontend = frontend
        self.id = spec.id
        self.part = spec.part
        self.adapter = adapter
        self.prompt_len = virtual + spec.prompt_len
        self.max_len = self.prompt_len + spec.max_tokens
        self.sampling = spec.sampling
        self.stop_tokens = frozenset(spec.stop_tokens)
        self.cache_salt = spec.cache_salt
        self.whole_spans = [(virtual + start, virtual + end) for start, end in spec.whole_spans]
        self.images = [use.moved(virtual) for use in spec.images]
        self.image_data = {use.digest: held[use.digest] for use in spec.images}  # A preemption may need it again.
        self.pool = spec.pool.moved(virtual) if spec.pool else None
        self.earlier_output = len(spec.tokens) - spec.prompt_len  # Of another attempt.
        self.cleared_at = virtual + len(spec.tokens) + spec.trial  # The length at which it is a suspect no more.

        self.tokens = array("i", [0] * virtual + spec.tokens)  # The prompt and the confirmed output.
        self.in_flight = 0  # Tokens that steps under way will sample.
        self.drafts_in_flight = 0  # The drafts among them.
        self.scheduled = 0  # Positions whose KV is written once those steps have run.
        self.cached_tokens = 0  # Of its own prompt, at the first admission.
        # The next prompt position to report a score for; the first token has none.
        self.next_scored = self.prompt_len if spec.sampling.prompt_logprobs is None else virtual + 1

        self.row: int | None = None
        self.finished = False
        self.is_stalled = False  # Its next span or image did not fit into the last step.
        self.overtaken = 0  # By later requests, while it waited for pages.
        self.ready_at = 0  # The pipeline's tick at which its last sampled token is back at the first stage.

        self.pages = Pages()
        self.drafter = DrafterState()
        self.times = Times(arrived=time.monotonic())

    @property
    def wanted(self) -> int:
        """Tokens to compute before the next can be sampled; 0 once the last is on its way."""
        length = len(self.tokens) + self.in_flight
        return 0 if self.in_flight and length >= self.max_len else length - self.scheduled

    @property
    def surely_scheduled(self) -> int:
        return self.scheduled - self.drafts_in_flight

    @property
    def virtual_tokens(self) -> int:
        return self.adapter.description.virtual_tokens if self.adapter else 0

    @property
    def scores_prompt(self) -> bool:
        return self.next_scored < self.prompt_len

    @property
    def first_read(self) -> int:
        """The earliest position whose result is wanted, and which no cache hit may therefore cover."""
        if self.pool:
            return self.pool.first
        return (self.next_scored if self.scores_prompt else len(self.tokens)) - 1

    def take_row(self, row: int, matched: int) -> None:
        """With so many leading tokens from the prefix cache."""
        self.row, self.scheduled = row, matched
        if not self.times.admitted:
            self.times.admitted = time.monotonic()
            self.cached_tokens = max(0, min(matched, self.prompt_len) - self.virtual_tokens)

    def leave_row(self) -> int:
        """Returns it. All that was computed counts as lost, until the prefix cache has it again."""
        assert self.row is not None
        row, self.row, self.scheduled = self.row, None, 0
        self.drafter.read, self.drafter.catching_up = 0, False
        return row

    def add_drafts(self, drafts: int) -> None:
        self.in_flight += drafts
        self.drafts_in_flight += drafts
        self.scheduled += drafts

    def settle_drafts(self, drafts: int, rejected: int) -> None:
        self.in_flight -= drafts
        self.drafts_in_flight -= drafts
        if self.row is not None:
            self.scheduled -= rejected
            self.drafter.read -= rejected

    def as_new_row(self, row: int) -> NewRow:
        return NewRow(
            row=row,
            tokens=self.tokens.tobytes(),
            prompt_len=self.prompt_len,
            computed=self.scheduled,
            sampling=self.sampling if self.scores_prompt else replace(self.sampling, prompt_logprobs=None),
            adapter=self.adapter.id if self.adapter else NO_ADAPTER,
            virtual_tokens=self.virtual_tokens,
            whole_spans=self.whole_spans,
            images=self.images,
            pool=self.pool,
        )

    def keep_mu(self, mu: float) -> None:
        """After a preemption, mirostat goes on from here."""
        assert self.sampling.mirostat
        self.sampling = replace(self.sampling, mirostat=replace(self.sampling.mirostat, mu=mu))

    def cut_at_or_before(self, position: int) -> int:
        """The nearest place where a chunk or a cache hit may end."""
        for start, end in self.whole_spans:
            if start < position < end:
                return start
        return position
