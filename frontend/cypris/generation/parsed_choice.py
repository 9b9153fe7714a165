"""A choice whose text is parsed into reasoning, answer and calls. Stop strings see only the answer."""

from copy import copy
from typing import Self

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

    def fork(self) -> Self:
        twin = super().fork()
        twin._parser = copy(self._parser)
        return twin

    def _settle(self, delta: Delta) -> None:
        parser, thoughts_before = self._parser, self._parser.thoughts
        delta.parsed, stop = self._cut(parser.push(delta.text, last=delta.finish is not None))
        if stop is not None:
            delta.finish, delta.stop_reason = "stop", stop
        elif parser.done:
            delta.finish = "stop"
        if delta.finish and (held := self._stops.flush()):
            delta.parsed.append(Answer(held))
        self.called = delta.finish == "stop" and parser.called
        if parser.thinking or parser.thoughts > thoughts_before:  # Reasoning opens a reply, so all so far is that.
            delta.reasoning_tokens = len(self.tokens) - self.reasoning_tokens
            self.reasoning_tokens = len(self.tokens)

    def _cut(self, pieces: list[Piece]) -> tuple[list[Piece], str | None]:
        """The pieces as far as a stop string, and that string."""
        kept: list[Piece] = []
        for piece in pieces:
            if isinstance(piece, Answer):
                text, stop = self._stops.push(piece.text, armed=len(self.tokens) > self._request.min_tokens)
                if text:
                    kept.append(Answer(text))
                if stop is not None:
                    return kept, stop
            else:
                kept += [Answer(held), piece] if (held := self._stops.flush()) else [piece]
        return kept, None
