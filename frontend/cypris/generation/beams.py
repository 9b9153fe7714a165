"""Beam search, by transformers' rules. Each step asks for one token's scores per beam, over the prefix cache."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from cypris.errors import ApiError
from cypris.generation.choice import Choice, Delta
from cypris.generation.link import Link, Series
from cypris.generation.request import Beams, GenerationRequest
from cypris_proto.engine_messages import FinishReason, Output
from cypris_proto.sampling import MAX_BEAM_SCORES, Sampling, TokenScore


@dataclass(frozen=True)
class _Beam:
    choice: Choice
    deltas: list[Delta]
    logprob: float


class _Candidate(NamedTuple):
    logprob: float  # Of the whole sequence.
    beam: _Beam
    scores: TokenScore
    place: int  # Among the scores.


class BeamSearch:
    """Fills one prompt's choices, best first, when the search is over."""

    def __init__(
        self, link: Link, choices: list[Choice], request: GenerationRequest, rules: Beams, vocab_size: int
    ) -> None:
        self._link, self._choices, self._request, self._rules = link, choices, request, rules
        self._spec = spec = choices[0].spec
        self._series = Series(link, spec.prompt_len)
        # Enough that a beam has `width` ways on, whichever of its likeliest tokens end it or are banned.
        self._too_early = {token for ban in spec.sampling.bans for token in ban.tokens}
        needed = min(2 * request.width + len({*spec.stop_tokens, *self._too_early}), MAX_BEAM_SCORES, vocab_size)
        self._sampling = Sampling(temperature=0, logprobs=max(needed, spec.sampling.logprobs or 0))
        self._length = 0
        self._running = [_Beam(choices[0].fork(), [], 0.0)]
        self._scores: dict[int, TokenScore] = {}  # Of this step, by running beam.
        self._finished: list[_Beam] = []  # Best first.

    def start(self) -> None:
        """Ask for the next step's scores."""
        spec, sampling = self._spec, self._sampling
        if not self._length:
            sampling = replace(sampling, prompt_logprobs=spec.sampling.prompt_logprobs)
        for number, beam in enumerate(self._running):
            tokens = spec.tokens + beam.choice.tokens
            step = replace(spec, tokens=tokens, max_tokens=self._length + 1, sampling=sampling, stop_tokens=[])
            self._series.submit(step, partial(self._read, number))

    def _read(self, number: int, output: Output, deltas: list[Delta]) -> None:
        if output.error:
            raise ApiError(500, output.error)
        if not self._length:
            self._running[0].choice.take(replace(output, tokens=[], finish=None), deltas)
        if not output.scores:
            return
        self._link.release(output.id)
        self._series.saw_token()
        self._scores[number] = output.scores[0]
        if len(self._scores) < len(self._running):
            return
        self._advance()
        if not self._is_over():
            self.start()
            return
        for choice, beam in zip(self._choices, self._finished, strict=False):
            choice.adopt(beam.choice, beam.deltas, deltas)
        self._series.end(self._choices[0].finish or "length", len(self._choices[0].tokens))

    def _advance(self) -> None:
        width, candidates = self._request.width, self._take_candidates()
        self._length += 1
        self._running = []
        is_last = self._length == self._spec.max_tokens
        for rank, candidate in enumerate(candidates[:width] if is_last else candidates):
            beam = self._extend(candidate)
            if not beam.choice.finish:
                self._running.append(beam)
            elif rank < width:
                self._finished.append(beam)
            if len(self._running) == width:
                break
        self._finished = sorted(self._finished, key=self._score, reverse=True)[:width]

    def _take_candidates(self) -> list[_Candidate]:
        """The likeliest first. Ties go by beam, and so not by the order in which the scores came."""
        banned = self._too_early if self._length < self._request.min_tokens else ()
        candidates = []
        for number, beam in enumerate(self._running):
            scores = self._scores.pop(number)
            for place, (token, logprob) in enumerate(zip(scores.top_ids, scores.top_logprobs, strict=True)):
                if token not in banned:
                    candidates.append(_Candidate(beam.logprob + logprob, beam, scores, place))
        return sorted(candidates, key=lambda candidate: -candidate.logprob)

    def _extend(self, candidate: _Candidate) -> _Beam:
        logprob, beam, scores, place = candidate
        token, top = scores.top_ids[place], self._spec.sampling.logprobs or 0
        score = TokenScore(scores.top_logprobs[place], scores.top_ids[:top], scores.top_logprobs[:top], place + 1)
        finish: FinishReason | None = "length" if self._length == self._spec.max_tokens else None
        if token in self._spec.stop_tokens:
            finish = "stop"
        choice, deltas = beam.choice.fork(), beam.deltas.copy()
        choice.take(Output(0, [token], choice.cached_tokens, finish, [score]), deltas)
        return _Beam(choice, deltas, logprob)

    def _score(self, beam: _Beam, length: int = 0) -> float:
        return beam.logprob / float((length or len(beam.choice.tokens)) ** self._rules.length_penalty)

    def _is_over(self) -> bool:
        rules = self._rules
        if not self._running or len(self._finished) < self._request.width:
            return not self._running
        hoped_length = self._spec.max_tokens if rules.early_stopping == "never" and rules.length_penalty > 0 else 0
        best_hope = self._score(self._running[0], hoped_length)
        return rules.early_stopping is True or best_hope <= self._score(self._finished[-1])
