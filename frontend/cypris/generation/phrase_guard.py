"""Keeps banned phrases out of a choice, however the model spells them.

A token that would complete one is dropped unseen, and the choice is submitted again with that token banned at
that position. Sampling is stateless, so this equals having masked it there.
"""

from msgspec.structs import replace

from cypris.errors import BadRequestError
from cypris.generation.bans import leaves_a_token
from cypris.generation.choice import Choice, Delta
from cypris.generation.link import Link, Series
from cypris.generation.request import GenerationRequest
from cypris.text.phrases import BannedPhrases, Hit, Progress
from cypris_proto.engine_messages import Output, TokenRequest
from cypris_proto.sampling import MAX_BANS, Ban

MOST_RETRIES = 1024
MOST_RETRIES_IN_PLACE = 32


class PhraseGuard:
    def __init__(
        self, link: Link, choice: Choice, request: GenerationRequest, phrases: BannedPhrases, vocab_size: int
    ) -> None:
        self._link, self._choice, self._request, self._phrases = link, choice, request, phrases
        self._vocab_size = vocab_size
        self._series = Series(link, choice.spec.prompt_len)
        self._mirostat = choice.spec.sampling.mirostat
        self._progress = Progress()
        self._room = MAX_BANS - sum(len(ban.tokens) for ban in choice.spec.sampling.bans)
        self._barred: set[int] = set()  # At the next position: the dropped tokens, and those like them.
        self._retries = self._retries_here = 0
        self._stops_short = False  # The open request ends before the choice does.

    def start(self) -> None:
        self._submit(self._choice.spec)

    def _read(self, output: Output, deltas: list[Delta]) -> None:
        choice = self._choice
        if output.tokens:
            self._series.saw_token()
        count, hit = self._scan(output)
        if count and self._mirostat and output.mirostat_mus:
            self._mirostat = replace(self._mirostat, mu=output.mirostat_mus[count - 1])
        if self._retries:
            output.cached_tokens = choice.cached_tokens
        breaks_off = hit or (self._stops_short and output.finish == "length")
        passed = replace(output, tokens=output.tokens[:count], finish=None, error=None) if breaks_off else output
        choice.take(passed, deltas)
        if not (breaks_off or choice.finish):
            return
        self._link.release(output.id)
        if not choice.finish:
            if not hit:
                self._submit(self._rest())
            elif not self._retry(output.tokens[count], hit):
                deltas.append(self._end_before(hit))
        if choice.finish:
            self._series.end(choice.finish, len(choice.tokens))

    def _end_before(self, hit: Hit) -> Delta:
        if self._choice.spec.sampling.grammar:  # To stop here would pass half an answer for a whole one.
            raise BadRequestError("banned_strings", f"the grammar leaves no way around {hit.phrase!r}")
        return self._choice.end("stop", hit.phrase)

    def _scan(self, output: Output) -> tuple[int, Hit | None]:
        """How many of the tokens may pass, and what the next one would complete."""
        request = self._request
        for count, token in enumerate(output.tokens):
            ends = output.finish == "stop" and count == len(output.tokens) - 1
            if not ends or request.include_stop:
                outcome = self._phrases.step(self._progress, token, skip_special=request.skip_special_tokens)
                if isinstance(outcome, Hit):
                    return count, outcome
                self._progress = outcome
            self._barred, self._retries_here = set(), 0
        return len(output.tokens), None

    def _retry(self, token: int, hit: Hit) -> bool:
        """False if the phrase cannot be avoided."""
        self._retries += 1
        self._retries_here += 1
        self._barred.update([token], self._phrases.alike(hit))
        if self._retries > MOST_RETRIES or self._retries_here > MOST_RETRIES_IN_PLACE:
            return False
        if not leaves_a_token((spec := self._rest()).sampling, self._choice.tokens, self._vocab_size):
            return False
        self._submit(spec)
        return True

    def _rest(self) -> TokenRequest:
        """What carries the choice on. Too many tokens for a `Ban` are banned outright, in a request for one token."""
        spec, made = self._choice.spec, self._choice.tokens
        sampling = replace(spec.sampling, mirostat=self._mirostat, prompt_logprobs=None)
        if len(self._barred) > self._room:
            sampling = replace(sampling, banned_tokens=list(self._barred.union(sampling.banned_tokens)))
            spec = replace(spec, max_tokens=len(made) + 1)
        elif self._barred:
            sampling = replace(sampling, bans=[*sampling.bans, Ban(list(self._barred), len(made), len(made) + 1)])
        return replace(spec, tokens=spec.tokens + made, sampling=sampling)

    def _submit(self, spec: TokenRequest) -> None:
        self._stops_short = spec.max_tokens < self._choice.spec.max_tokens
        self._series.submit(spec, self._read)
