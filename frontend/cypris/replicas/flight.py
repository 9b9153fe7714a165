"""An open request, with all that is needed to submit it again."""

import time
from abc import ABC, abstractmethod

from msgspec.structs import replace

from cypris.errors import ApiError
from cypris.replicas.marks import Marks
from cypris.replicas.replica import Replica, Shift
from cypris.served_model import ServedModel
from cypris_proto.engine_messages import Output, TokenRequest, Welcome

PROGRESS_TOKENS = 8  # They clear a request of the losses before them.
SUSPECT_STRIKES = 2


class Party(ABC):
    """Requests that have one reader. They fail together and pause together, and never learn that they have moved."""

    def __init__(self, model: ServedModel) -> None:
        self.model = model
        self.flights: dict[int, Flight] = {}  # By request id.
        self.is_paused = False
        self.home: Shift | None = None  # Where the latest went.
        self.last_prompt: tuple[list[int], Marks] | None = None  # Only where there is a choice of replicas.
        self.series_homes: dict[int, Shift] = {}

    @abstractmethod
    def receive(self, output: Output) -> None: ...

    @abstractmethod
    def fail(self, error: ApiError) -> None:
        """None of its requests is open any more."""


class Flight:
    def __init__(self, party: Party, spec: TokenRequest) -> None:
        self.party, self.spec, self.began = party, spec, time.monotonic()
        self.shift: Shift | None = None  # None while it waits or is paused.
        self.last_replica: Replica | None = None
        self.attempt = spec.id  # Each attempt has an id of its own, so that no late output is taken for the next one's.
        self.made: list[int] = []
        self._mu: float | None = None
        self._cached_tokens: int | None = None
        self._scored = self._scored_again = 0  # Prompt scores that were delivered, and that this attempt will repeat.
        self._strikes = self._cleared_at = 0

    @property
    def strikes(self) -> int:
        """The losses of its engines since it last made progress."""
        return self._strikes if len(self.made) < self._cleared_at else 0

    @property
    def is_suspect(self) -> bool:
        return self.strikes >= SUSPECT_STRIKES

    def strike(self) -> None:
        self._strikes, self._cleared_at = self.strikes + 1, len(self.made) + PROGRESS_TOKENS

    def room_in(self, welcome: Welcome) -> int:
        """For its whole output."""
        adapter = self.party.model.adapter
        return welcome.max_model_len - self.spec.prompt_len - (adapter.description.virtual_tokens if adapter else 0)

    def fits(self, welcome: Welcome) -> bool:
        spec = self.spec
        longest_span = max((end - start for start, end in spec.whole_spans), default=0)
        return spec.max_tokens <= self.room_in(welcome) and longest_span <= welcome.longest_span

    def next_attempt(self, attempt: int, welcome: Welcome) -> TokenRequest | None:
        """Its output is capped to the engine's context. None if that leaves no room to go on."""
        spec, sampling, room = self.spec, self.spec.sampling, self.room_in(welcome)
        tokens = spec.tokens + self.made if self.made else spec.tokens
        if room < min(spec.max_tokens, len(tokens) - spec.prompt_len + 1):
            return None
        if self.made:
            sampling = replace(sampling, prompt_logprobs=None)
        if sampling.mirostat and self._mu is not None:
            sampling = replace(sampling, mirostat=replace(sampling.mirostat, mu=self._mu))
        self.attempt, self._scored_again = attempt, self._scored
        trial = self._cleared_at - len(self.made) if self.is_suspect else 0
        most = min(spec.max_tokens, room)
        return replace(spec, id=attempt, tokens=tokens, max_tokens=most, sampling=sampling, trial=trial)

    def take(self, output: Output) -> None:
        """Notes it, and makes it what the first attempt would have given."""
        self.made += output.tokens
        if self._cached_tokens is None:
            self._cached_tokens = output.cached_tokens
        else:
            output.cached_tokens = self._cached_tokens
        output.id = self.spec.id
        if output.mirostat_mus:
            self._mu = output.mirostat_mus[-1]
        if scores := output.prompt_scores:
            output.prompt_scores = scores[self._scored_again :]
            self._scored_again = max(0, self._scored_again - len(scores))
            self._scored += len(output.prompt_scores)
