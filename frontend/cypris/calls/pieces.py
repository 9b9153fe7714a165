"""What a reply's text is parsed into. A call's pieces are never mixed with others."""

from collections.abc import Iterable
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str


@dataclass(frozen=True, slots=True)
class Answer:
    text: str


@dataclass(frozen=True, slots=True)
class CallStart:
    index: int  # Among the choice's calls.
    id: str
    name: str


@dataclass(frozen=True, slots=True)
class Arguments:
    """The next part of a JSON object."""

    index: int
    text: str


@dataclass(frozen=True, slots=True)
class CallEnd:
    """The arguments are a whole object. A call that was cut short or went wrong has no end."""

    index: int


Piece = Reasoning | Answer | CallStart | Arguments | CallEnd


@dataclass
class Call:
    id: str
    name: str
    arguments: str = ""
    finished: bool = False


@dataclass
class Reply:
    reasoning: str = ""
    answer: str = ""
    calls: list[Call] = field(default_factory=list)


def gather(pieces: Iterable[Piece]) -> Reply:
    reasoning: list[str] = []
    answer: list[str] = []
    calls: list[Call] = []
    arguments: list[list[str]] = []  # The parts of each call's.
    for piece in pieces:
        match piece:
            case Reasoning(text):
                reasoning.append(text)
            case Answer(text):
                answer.append(text)
            case CallStart(_, call_id, name):
                calls.append(Call(call_id, name))
                arguments.append([])
            case Arguments(index, text):
                arguments[index].append(text)
            case CallEnd(index):
                calls[index].finished = True
    for call, parts in zip(calls, arguments, strict=True):
        call.arguments = "".join(parts)
    return Reply("".join(reasoning), "".join(answer), calls)
