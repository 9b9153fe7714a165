"""Runs a request, and gives its choices' tokens as they come."""

import hashlib
from collections.abc import AsyncIterator

from msgspec.structs import replace

from cypris.engine_client import EngineClient
from cypris.generation.beams import BeamSearch
from cypris.generation.best_of import BestOf
from cypris.generation.choice import Choice, Delta
from cypris.generation.link import Link
from cypris.generation.parsed_choice import ParsedChoice
from cypris.generation.phrase_guard import PhraseGuard
from cypris.generation.request import GenerationRequest, check_size
from cypris.served_model import ServedModel
from cypris.text.prompt import Prompt
from cypris_proto.engine_messages import Asked, Output, TokenRequest
from cypris_proto.sampling import Sampling


class _Plain:
    """A choice that is one request to the engine."""

    def __init__(self, link: Link, choice: Choice) -> None:
        self._link, self._choice = link, choice

    def start(self) -> None:
        self._link.submit(self._choice.spec, self._read)

    def _read(self, output: Output, deltas: list[Delta]) -> None:
        self._choice.take(output, deltas)
        if self._choice.finish:
            self._link.release(output.id)


class Generation:
    """`start` it, iterate over it for batches of deltas, and `cancel` it in the end, however it went.

    With best_of or beams, a prompt's deltas all come at once, when its choices are known.
    """

    def __init__(self, engine: EngineClient, model: ServedModel, request: GenerationRequest) -> None:
        check_size(request, model.max_model_len)
        self._link, self._model, self.request = Link(engine, model), model, request
        self.cancelled = False
        self.choices: list[Choice] = []
        self._jobs: list[_Plain | PhraseGuard | BeamSearch] = []
        self._contests: dict[Choice, BestOf] = {}  # By candidate.
        for prompt in request.prompts:
            self._add(prompt)

    @property
    def prompt_tokens(self) -> int:
        return sum(self.request.prompt_lengths)

    @property
    def cached_tokens(self) -> int:
        return sum(choice.cached_tokens for choice in self.choices[:: self.request.n])

    @property
    def output_tokens(self) -> int:
        return sum(len(choice.tokens) for choice in self.choices)

    @property
    def reasoning_tokens(self) -> int:
        """They are among the output tokens."""
        return sum(choice.reasoning_tokens for choice in self.choices)

    def by_choice(self, deltas: list[Delta]) -> list[list[Delta]]:
        """In the order of `choices`."""
        own: dict[Choice, list[Delta]] = {choice: [] for choice in self.choices}
        for delta in deltas:
            own[delta.choice].append(delta)
        return list(own.values())

    def start(self) -> None:
        jobs, self._jobs, request = self._jobs, [], self.request
        if not jobs:
            return
        if images := [image for prompt in request.prompts for image in prompt.image_data.values()]:
            self._link.hold(images)
        for job in jobs:
            job.start()
        self._link.engine.report(self._link, Asked(len(request.prompts), request.n, request.width))

    def cancel(self) -> None:
        """Free whatever still runs, and end the iteration."""
        self.cancelled |= bool(self._jobs or self._link.readers)
        self._jobs = []
        self._link.close()

    async def __aiter__(self) -> AsyncIterator[list[Delta]]:
        """A reader that has fallen behind gets all that has piled up in one batch."""
        while self._link.readers or self._link.series:  # A series that fails between its requests has no reader.
            deltas = await self._link.read()
            if self._contests:
                deltas = self._winners(deltas)
            if deltas:
                yield deltas

    def _winners(self, deltas: list[Delta]) -> list[Delta]:
        chosen: list[Delta] = []
        for delta in deltas:
            self._contests[delta.choice].take(delta, chosen)
        return chosen

    def _add(self, prompt: Prompt) -> None:
        request, vocab_size = self.request, self._model.prompts.vocab_size
        seed = self._model.seed_for(request.seed)
        choices = self._new_choices(prompt, request.n, request.sampling, seed)
        if request.beams and request.max_tokens != 0:
            self._jobs.append(BeamSearch(self._link, choices, request, request.beams, vocab_size))
        elif request.width > request.n:
            scored = replace(request.sampling, logprobs=request.sampling.logprobs or 0)
            candidates = self._new_choices(prompt, request.width, scored, seed)
            self._contests |= dict.fromkeys(candidates, BestOf(choices, candidates))
            self._jobs += map(self._sampling_job, candidates)
        else:
            self._jobs += map(self._sampling_job, choices)
        self.choices += choices

    def _sampling_job(self, choice: Choice) -> _Plain | PhraseGuard:
        if phrases := self.request.phrases:
            return PhraseGuard(self._link, choice, self.request, phrases, self._model.prompts.vocab_size)
        return _Plain(self._link, choice)

    def _new_choices(self, prompt: Prompt, count: int, sampling: Sampling, seed: int) -> list[Choice]:
        request, model, choices = self.request, self._model, []
        kind = ParsedChoice if request.layout else Choice
        room = model.max_model_len - len(prompt.tokens)
        stop_tokens = request.stop_tokens + ([] if request.ignore_eos else model.end_tokens)
        for number in range(count):
            spec = TokenRequest(
                id=self._link.engine.new_id(),
                tokens=prompt.tokens,
                prompt_len=len(prompt.tokens),
                max_tokens=room if request.max_tokens is None else min(room, request.max_tokens),
                sampling=replace(sampling, seed=_choice_seed(seed, number)),
                stop_tokens=stop_tokens,
                cache_salt=request.cache_salt,
                whole_spans=prompt.whole_spans,
                images=prompt.images,
            )
            choices.append(kind(len(self.choices) + number, spec, request, model))
        return choices


def _choice_seed(seed: int, number: int) -> int:
    """`number` counts within one prompt, so that neither other prompts nor `n` change what a choice says."""
    return int.from_bytes(hashlib.blake2b(f"{seed:x} {number}".encode(), digest_size=8).digest()) >> 1
