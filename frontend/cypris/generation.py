"""The one internal request and its one stream of events. Every API dialect translates to and from these."""

import asyncio
import hashlib
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Literal

from msgspec.structs import replace

from cypris.engine_client import EngineClient
from cypris.errors import ApiError, BadRequestError
from cypris.served_model import ServedModel
from cypris.text.detokenizer import Detokenizer
from cypris.text.stops import StopMatcher
from cypris_proto.engine_messages import Output, TokenRequest
from cypris_proto.sampling import Sampling, TokenScore

MOST_CHOICES = 2048
MOST_PROMPT_TOKENS = 2**23  # Over all choices.
MOST_PROMPT_SCORES = 2**22


@dataclass(frozen=True)
class GenerationRequest:
    prompts: list[list[int]]
    prompt_field: str  # What errors call the prompts.
    sampling: Sampling  # Its seed is derived, for each choice, from `seed`.
    n: int = 1
    seed: int | None = None
    max_tokens: int | None = None  # Capped by the room that is left in the context.
    stop: list[str] = field(default_factory=list)
    stop_tokens: list[int] = field(default_factory=list)
    ignore_eos: bool = False
    include_stop: bool = False
    skip_special_tokens: bool = True
    cache_salt: str = ""


@dataclass(slots=True)
class Delta:
    """One token of one choice. Only a choice that was asked for no tokens has a delta without one."""

    choice: "Choice"
    token: int | None
    text: str  # It can lag the tokens: part of a character, or of a possible stop string, is held back.
    offset: int  # Where the token's own text starts in the output.
    score: TokenScore | None = None
    finish: Literal["stop", "length"] | None = None
    stop_reason: str | int | None = None  # The request's own stop string or token that matched.


class Choice:
    """One sequence. It holds what the engine needs to carry on: the request, and the tokens so far."""

    def __init__(self, index: int, spec: TokenRequest, request: GenerationRequest, model: ServedModel) -> None:
        self.index, self.spec = index, spec
        self.tokens: list[int] = []
        self.prompt_scores: list[TokenScore] = []  # Complete by the first delta.
        self.cached_tokens = 0
        self.finished = False
        self._request = request
        self._text = Detokenizer(model.prompts.vocabulary, spec.tokens, skip_special=request.skip_special_tokens)
        self._stops = StopMatcher(request.stop, include=request.include_stop)

    def take(self, output: Output, deltas: list[Delta]) -> None:
        self.cached_tokens = output.cached_tokens
        if output.prompt_scores:
            self.prompt_scores += output.prompt_scores
        for index, token in enumerate(output.tokens):
            deltas.append(delta := self._take_token(token, output.finish if index == len(output.tokens) - 1 else None))
            if output.scores:
                delta.score = output.scores[index]
            if delta.finish:
                self.finished = True
                return
        if output.finish:
            self.finished = True
            deltas.append(Delta(self, None, "", 0, finish="length"))

    def _take_token(self, token: int, finish: str | None) -> Delta:
        self.tokens.append(token)
        offset = self._text.length
        text = "" if finish == "stop" and not self._request.include_stop else self._text.push(token)
        text, stop = self._stops.push(text + self._text.flush() if finish else text)
        if stop is not None:
            return Delta(self, token, text, offset, finish="stop", stop_reason=stop)
        if not finish:
            return Delta(self, token, text, offset)
        text += self._stops.flush()
        if finish == "length":
            return Delta(self, token, text, offset, finish="length")
        return Delta(self, token, text, offset, None, "stop", token if token in self._request.stop_tokens else None)


class Generation:
    """`start` it, iterate over it for batches of deltas, and `cancel` it in the end, however it went."""

    def __init__(self, engine: EngineClient, model: ServedModel, request: GenerationRequest) -> None:
        _check_size(request, model.max_model_len)
        self._engine, self._model, self.request = engine, model, request
        self._inbox: list[Output] = []
        self._woken = asyncio.Event()
        self._error: ApiError | None = None
        self.cancelled = False
        stop_tokens = request.stop_tokens + ([] if request.ignore_eos else model.end_tokens)
        self.choices: list[Choice] = []
        for prompt in request.prompts:
            room = model.max_model_len - len(prompt)
            max_tokens = room if request.max_tokens is None else min(room, request.max_tokens)
            seed = model.seeds.getrandbits(63) if request.seed is None else request.seed
            for number in range(request.n):
                sampling = replace(request.sampling, seed=_choice_seed(seed, number))
                spec = TokenRequest(
                    engine.new_id(), prompt, len(prompt), max_tokens, sampling, stop_tokens, request.cache_salt
                )
                self.choices.append(Choice(len(self.choices), spec, request, model))
        self._open = {choice.spec.id: choice for choice in self.choices}

    @property
    def prompt_tokens(self) -> int:
        return sum(map(len, self.request.prompts))

    @property
    def cached_tokens(self) -> int:
        return sum(choice.cached_tokens for choice in self.choices[:: self.request.n])

    @property
    def output_tokens(self) -> int:
        return sum(len(choice.tokens) for choice in self.choices)

    def start(self) -> None:
        self._engine.submit(self._model, [choice.spec for choice in self.choices], self)

    def cancel(self) -> None:
        """Free whatever still runs, and end the iteration."""
        self.cancelled |= bool(self._open)
        self._engine.abort(list(self._open), "abort")
        self._open.clear()
        self._woken.set()

    def receive(self, output: Output) -> None:
        self._inbox.append(output)
        self._woken.set()

    def fail(self, error: ApiError) -> None:
        self._error = error
        self._woken.set()

    async def __aiter__(self) -> AsyncIterator[list[Delta]]:
        """A reader that has fallen behind gets all that has piled up in one batch."""
        while self._open:
            await self._woken.wait()
            self._woken.clear()
            if deltas := self._read_inbox():
                yield deltas
            if self._error and self._open and not self._inbox:
                raise self._error

    def _read_inbox(self) -> list[Delta]:
        outputs, self._inbox = self._inbox, []
        deltas: list[Delta] = []
        for output in outputs:
            if output.error:
                self._error = ApiError(500, output.error)
            elif choice := self._open.get(output.id):
                choice.take(output, deltas)
                if choice.finished:
                    del self._open[output.id]
                    self._engine.abort([output.id], "stop")
        return deltas


def check_choice_count(prompts: int, n: int, prompt_field: str) -> None:
    if prompts * n > MOST_CHOICES:
        raise BadRequestError("n" if n > 1 else prompt_field, f"prompts times n is limited to {MOST_CHOICES}")


def _check_size(request: GenerationRequest, max_model_len: int) -> None:
    check_choice_count(len(request.prompts), request.n, request.prompt_field)
    if not request.prompts or not all(request.prompts):
        raise BadRequestError(request.prompt_field, "it has no tokens")
    longest = max(map(len, request.prompts))
    if longest + (request.max_tokens != 0) > max_model_len:
        problem = f"its {longest} tokens leave no room for output: the maximum context length is {max_model_len} tokens"
        raise BadRequestError(request.prompt_field, problem, "context_length_exceeded")
    tokens, top = request.n * sum(map(len, request.prompts)), request.sampling.prompt_logprobs
    if tokens > MOST_PROMPT_TOKENS:
        raise BadRequestError(request.prompt_field, f"prompt tokens times n is limited to {MOST_PROMPT_TOKENS}")
    if top is not None and tokens * (top + 1) > MOST_PROMPT_SCORES:
        raise BadRequestError(
            "logprobs", f"prompt tokens times n times (logprobs + 1) is limited to {MOST_PROMPT_SCORES}"
        )


def _choice_seed(seed: int, number: int) -> int:
    return int.from_bytes(hashlib.blake2b(f"{seed:x} {number}".encode(), digest_size=8).digest()) >> 1
