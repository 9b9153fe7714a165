"""One sequence's tokens become its text, up to where it stops."""

from copy import copy
from dataclasses import dataclass, replace
from typing import Literal, Self

from cypris.calls.pieces import Answer, Piece
from cypris.errors import ApiError, BadRequestError
from cypris.generation.bans import require_a_token
from cypris.generation.request import GenerationRequest
from cypris.served_model import ServedModel
from cypris.text.detokenizer import Detokenizer
from cypris.text.stops import StopMatcher
from cypris_proto.engine_messages import FinishReason, Output, TokenRequest
from cypris_proto.sampling import TokenScore

Finish = Literal["stop", "length"]


@dataclass(slots=True)
class Delta:
    """One token of one choice. Only a choice's last delta can be without one."""

    choice: "Choice"
    token: int | None
    text: str  # It can lag the tokens: part of a character, or of a possible stop string, is held back.
    offset: int  # Where the token's own text starts in the output.
    score: TokenScore | None = None
    finish: Finish | None = None
    stop_reason: str | int | None = None  # The request's own stop string or token that matched.
    parsed: list[Piece] | None = None  # None where there is nothing to parse. Otherwise no stop string cuts `text`.
    reasoning_tokens: int = 0  # That it adds. The end of an opening tag adds the tag's earlier tokens too.

    @property
    def pieces(self) -> list[Piece]:
        """The text as reasoning, answer and calls. No piece has empty text."""
        if self.parsed is None:
            return [Answer(self.text)] if self.text else []
        return self.parsed


class Choice:
    """One sequence. It holds what the engine needs to carry on: the request, and the tokens so far."""

    def __init__(self, index: int, spec: TokenRequest, request: GenerationRequest, model: ServedModel) -> None:
        self.index, self.spec = index, spec
        self.tokens: list[int] = []
        self.prompt_scores: list[TokenScore] = []  # Complete by the first delta.
        self.cached_tokens = self.reasoning_tokens = 0
        self.called = False  # It stopped, having made calls, and all of them are finished.
        self.finish: Finish | None = None
        self._request, self._vocab_size = request, model.prompts.vocab_size
        self._text = Detokenizer(model.prompts.vocabulary, spec.tokens, skip_special=request.skip_special_tokens)
        self._stops = StopMatcher(request.stop, include=request.include_stop)

    def take(self, output: Output, deltas: list[Delta]) -> None:
        """Token by token, so that it ends in the same place however they are grouped. An error comes after them."""
        self.cached_tokens = output.cached_tokens
        last = -1 if output.error else len(output.tokens) - 1
        if output.prompt_scores:
            self.prompt_scores += output.prompt_scores
        for index, token in enumerate(output.tokens):
            deltas.append(delta := self._take_token(token, output.finish if index == last else None))
            if output.scores:
                delta.score = output.scores[index]
            if delta.finish:
                self.finish = delta.finish
                return
        if output.error:
            require_a_token(self.spec.sampling, self.tokens, self._vocab_size)
            raise BadRequestError(None, output.error) if output.refused else ApiError(500, output.error)
        if output.finish:
            deltas.append(self.end("length"))

    def end(self, finish: Finish, stop_reason: str | None = None) -> Delta:
        """End without another token."""
        self._settle(delta := Delta(self, None, self._text.flush(), self._text.length, None, finish, stop_reason))
        self.finish = delta.finish
        return delta

    def fork(self) -> Self:
        twin = copy(self)
        twin.tokens, twin._text, twin._stops = self.tokens.copy(), copy(self._text), copy(self._stops)
        return twin

    def adopt(self, other: "Choice", its_deltas: list[Delta], deltas: list[Delta]) -> None:
        """Become the sequence that another has finished."""
        self.tokens, self.finish = other.tokens, other.finish
        self.reasoning_tokens, self.called = other.reasoning_tokens, other.called
        self.prompt_scores, self.cached_tokens = other.prompt_scores, other.cached_tokens
        scored = self.spec.sampling.logprobs is not None
        deltas += (replace(delta, choice=self, score=delta.score if scored else None) for delta in its_deltas)

    def _take_token(self, token: int, finish: FinishReason | None) -> Delta:
        self.tokens.append(token)
        offset, is_hidden = self._text.length, finish == "stop" and not self._request.include_stop
        delta = Delta(self, token, "" if is_hidden else self._text.push(token), offset)
        if finish:
            delta.text += self._text.flush()
            delta.finish = "length" if finish == "length" else "stop"
            if finish == "stop" and token in self._request.stop_tokens:
                delta.stop_reason = token
        self._settle(delta)
        return delta

    def _settle(self, delta: Delta) -> None:
        """Leaves in it the text that is safe to show, and ends it at a stop string."""
        delta.text, stop = self._stops.push(delta.text, armed=len(self.tokens) > self._request.min_tokens)
        if stop is not None:
            delta.finish, delta.stop_reason = "stop", stop
        elif delta.finish:
            delta.text += self._stops.flush()
