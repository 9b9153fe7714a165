"""Words a reply as a list of blocks, each of which opens, grows and closes."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from cypris.bodies.decoding import Json
from cypris.calls.pieces import Answer, Arguments, CallEnd, CallStart, Piece, Reasoning
from cypris.generation import Delta

BYTES_PER_EVENT = 160


@dataclass
class Block:
    index: int
    first: Reasoning | Answer | CallStart
    parts: list[str] = field(default_factory=list)  # Of its text, or of a call's arguments.
    complete: bool = False

    @property
    def text(self) -> str:
        return "".join(self.parts)


class BlockWording(ABC):
    """A whole reply is what its stream would have added up to."""

    id: str

    def __init__(self) -> None:
        self.last: Delta | None = None  # Once it has come.
        self._begun, self._blocks = False, 0
        self._block: Block | None = None

    def size(self, deltas: list[Delta]) -> int:
        return BYTES_PER_EVENT * len(deltas)

    def whole(self, deltas: list[Delta]) -> Json:
        deque(self.chunks(deltas), maxlen=0)
        return self.reply()

    def chunks(self, deltas: list[Delta]) -> Iterator[Json]:
        if not self._begun:
            self._begun = True
            yield from self._opening()
        for delta in deltas:
            for piece in delta.pieces:
                yield from self._take(piece)
            if delta.finish:
                self.last = delta
                if not self._blocks:  # Clients read the first block without looking.
                    yield from self._start(Answer(""))
                yield from self._stop(text_is_complete=delta.finish == "stop")

    @abstractmethod
    def closing_chunks(self) -> Iterable[Json]: ...

    @abstractmethod
    def reply(self) -> Json: ...

    @abstractmethod
    def _opening(self) -> Iterable[Json]: ...

    @abstractmethod
    def _opened(self, block: Block) -> Iterable[Json]: ...

    @abstractmethod
    def _grown(self, block: Block, text: str) -> Iterable[Json]: ...

    @abstractmethod
    def _closed(self, block: Block) -> Iterable[Json]: ...

    def _take(self, piece: Piece) -> Iterator[Json]:
        if isinstance(piece, CallStart):
            yield from self._start(piece)
        elif isinstance(piece, CallEnd):
            assert self._block
            self._block.complete = True
            yield from self._stop()
        else:
            if not isinstance(piece, Arguments) and not (self._block and type(self._block.first) is type(piece)):
                yield from self._start(piece)
            assert self._block
            self._block.parts.append(piece.text)
            yield from self._grown(self._block, piece.text)

    def _start(self, first: Reasoning | Answer | CallStart) -> Iterator[Json]:
        yield from self._stop()
        self._block, self._blocks = Block(self._blocks, first), self._blocks + 1
        yield from self._opened(self._block)

    def _stop(self, *, text_is_complete: bool = True) -> Iterator[Json]:
        if block := self._block:
            block.complete |= text_is_complete and not isinstance(block.first, CallStart)
            self._block = None
            yield from self._closed(block)
