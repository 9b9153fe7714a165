"""A request as the scheduler sees it: a few lengths, a row and its pages."""

import time
from array import array
from collections.abc import Mapping

from msgspec.structs import replace

from cypris_engine.drafting.acceptance import Evidence
from cypris_proto.adapters import NO_ADAPTER, Adapter
from cypris_proto.engine_messages import TokenRequest
from cypris_proto.images import Image
from cypris_proto.pooling import Pool
from cypris_proto.worker_messages import NewRow


class Request:
    """Invariant: scheduled <= len(tokens) + in_flight. The difference is the work that a step may take.

    Lengths count the drafts under way as accepted, and are corrected when a result comes.
    """

    def __init__(
        self, frontend: bytes, spec: TokenRequest, adapter: Adapter | None = None, held: Mapping[bytes, Image] = {}
    ) -> None:
        self.adapter = adapter
        self.virtual_tokens = virtual = adapter.description.virtual_tokens if adapter else 0  # They lead the prompt.
        self.frontend = frontend
        self.id = spec.id
        self.prompt_len = virtual + spec.prompt_len
        self.max_len = self.prompt_len + spec.max_tokens
        self.sampling = spec.sampling
        self.stop_tokens = frozenset(spec.stop_tokens)
        self.cache_salt = spec.cache_salt
        self.whole_spans = [(virtual + start, virtual + end) for start, end in spec.whole_spans]
        self.images = [use.moved(virtual) for use in spec.images]
        self.image_data = {use.digest: held[use.digest] for use in spec.images}  # A preemption may need it again.
        self.pool = _moved(spec.pool, virtual) if spec.pool else None
        self.part = spec.part

        self.tokens = array("i", [0] * virtual + spec.tokens)  # The prompt and the confirmed output.
        self.earlier_output = len(spec.tokens) - spec.prompt_len  # Of another attempt.
        self.cleared_at = len(self.tokens) + spec.trial  # The length at which it is a suspect no more.
        self.in_flight = 0  # Tokens that steps under way will sample.
        self.doubtful = 0  # The drafts among them.
        self.scheduled = 0  # Positions whose KV is written once those steps have run.
        self.row: int | None = None
        self.finished = False
        self.ready_at = 0  # The pipeline's tick at which its last sampled token is back at the first stage.
        self.is_stalled = False  # Its next span or image did not fit into the last step.
        self.overtaken = 0  # By later requests, while it waited for pages.
        # The next prompt position to report a score for; the first token has none.
        self.next_scored = self.prompt_len if spec.sampling.prompt_logprobs is None else virtual + 1

        self.evidence = Evidence()
        self.drafter_read = 0  # Leading tokens that are in the drafter's cache once the steps under way have run.
        self.catching_up = False  # The drafter has begun to read a context that takes it several steps.

        self.page_tables: list[list[int]] = []  # Per group of attention layers. 0 stands for a page given back.
        self.state_pages: list[int] = []  # The recurrent group's table.
        self.page_hashes: list[bytes] = []
        self.published_pages = 0
        self.cached_tokens = 0  # At the first admission.
        self.restored_tokens = 0  # Those of them that it owes to the swap space.

        self.arrived_at = time.monotonic()
        self.admitted_at = 0.0
        self.first_token_at = 0.0
        self.last_token_at = 0.0

    @property
    def wanted(self) -> int:
        """Tokens to compute before the next can be sampled; 0 once the last is on its way."""
        length = len(self.tokens) + self.in_flight
        return 0 if self.in_flight and length >= self.max_len else length - self.scheduled

    @property
    def surely_scheduled(self) -> int:
        return self.scheduled - self.doubtful

    def add_drafts(self, drafts: int) -> None:
        self.in_flight += drafts
        self.doubtful += drafts
        self.scheduled += drafts

    def settle_drafts(self, drafts: int, rejected: int) -> None:
        self.in_flight -= drafts
        self.doubtful -= drafts
        if self.row is not None:
            self.scheduled -= rejected
            self.drafter_read -= rejected

    @property
    def scores_prompt(self) -> bool:
        return self.next_scored < self.prompt_len

    @property
    def first_read(self) -> int:
        """The earliest position whose result is wanted, and which no cache hit may therefore cover."""
        if self.pool:
            return self.pool.first
        return (self.next_scored if self.scores_prompt else len(self.tokens)) - 1

    def as_new_row(self, row: int, computed: int) -> NewRow:
        return NewRow(
            row=row,
            tokens=self.tokens.tobytes(),
            prompt_len=self.prompt_len,
            computed=computed,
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


def _moved(pool: Pool, by: int) -> Pool:
    return Pool(pool.first + by, None if pool.second_segment is None else pool.second_segment + by)
