"""A choice whose text is parsed into reasoning, answer and calls. Stop strings see only the answer."""

from copy import copy
from typing import Literal, Self

from cypris.calls.parser import Parser
from cypris.calls.pieces import Answer, Piece
from cypris.generation.choice import Choice, Delta
from cypris.generation.request import GenerationRequest
from cypris.served_model import ServedModel
from cypris_proto.engine_messages import TokenRequest


class ParsedChoice(Choice):
    def __init__(self, index: int, spec: TokenRequest, request: GenerationRequest, model: ServedModel) -> None:
        super().__init__(index, spec, request, model)
        assert request.layout
        self._parser = Parser(request.layout)
        self._text.keep(request.layout.marker_tokens)

    def end(self, finish: Literal["stop", "length"], stop_reason: str | None = None) -> Delta:
        delta = self._parse(Delta(self, None, self._text.flush(), self._text.length, None, finish, stop_reason))
        self.finish = delta.finish
        return delta

    def fork(self) -> Self:
        twin = super().fork()
        twin._parser = copy(self._parser)
        return twin

    def _take_token(self, token: int, finish: str | None) -> Delta:
        self.tokens.append(token)
        parser, offset = self._parser, self._text.length
        text = "" if finish == "stop" and not self._request.include_stop else self._text.push(token)
        delta, thoughts = Delta(self, token, text + self._text.flush() if finish else text, offset), parser.thoughts
        if finish:
            delta.finish = "length" if finish == "length" else "stop"
            delta.stop_reason = token if finish == "stop" and token in self._request.stop_tokens else None
        self._parse(delta)
        if parser.thinking or parser.thoughts > thoughts:
            delta.reasoning_tokens, self.reasoning_tokens = len(self.tokens) - self.reasoning_tokens, len(self.tokens)
        return delta

    def _parse(self, delta: Delta) -> Delta:
        delta.parsed, stop = self._cut(self._parser.push(delta.text, last=delta.finish is not None))
        if stop is not None:
            delta.finish, delta.stop_reason = "stop", stop
        elif self._parser.done:
            delta.finish = "stop"
        if delta.finish and (held := self._stops.flush()):
            delta.parsed.append(Answer(held))
        self.called = delta.finish == "stop" and self._parser.called
        return delta

    def _cut(self, pieces: list[Piece]) -> tuple[list[Piece], str | None]:
        """The pieces as far as a stop string, and that string."""
        kept: list[Piece] = []
        for piece in pieces:
            if isinstance(piece, Answer):
                text, stop = self._stops.push(piece.text, armed=len(self.tokens) > self._request.min_tokens)
                kept += [Answer(text)] * bool(text)
                if stop is not None:
                    return kept, stop
            else:
                kept += [Answer(held), piece] if (held := self._stops.flush()) else [piece]
        return kept, None
