"""Reads text that arrives in pieces as if it were all there.

Each method is a generator that yields when it needs more. What it returns never depends on where the text was cut.
"""

import functools
import re
from collections.abc import Callable, Generator
from typing import TypeVar

Result = TypeVar("Result")
Wait = Generator[None, None, Result]
Sink = Callable[[str], object]

_VISIBLE = re.compile(r"\S")
_STRUCTURE = re.compile(r'["{}\[\]<`]')  # Outside strings, the last two can only start a format's marker.
_IN_STRING = re.compile(r'["\\\x00-\x1f]')
_ESCAPES = {"\n": "\\n", "\t": "\\t", "\r": "\\r"}


class Scanner:
    def __init__(self) -> None:
        self.text = ""  # Not yet read.
        self.ended = False
        self._taken: list[str] = []  # Since the checkpoint.

    def take(self, count: int) -> str:
        taken, self.text = self.text[:count], self.text[count:]
        self._taken.append(taken)
        return taken

    def checkpoint(self) -> None:
        self._taken = []

    def rewind(self) -> None:
        self.text, self._taken = "".join(self._taken) + self.text, []

    def peek(self) -> Wait[str]:
        """The next character that is not whitespace, or none at the end."""
        at = yield from self._visible(0)
        return self.text[at : at + 1]

    def accept(self, literal: str, *, or_cut: bool = False) -> Wait[bool]:
        """Takes the literal if it comes next, however either is spaced. `or_cut` lets the text end within it."""
        if (end := (yield from self._end_of(literal, or_cut))) is not None:
            self.take(end)
        return end is not None

    def comes(self, literal: str) -> Wait[bool]:
        """The same, but it leaves it unread."""
        return (yield from self._end_of(literal, False)) is not None

    def until(self, markers: tuple[str, ...], sink: Sink) -> Wait[str]:
        """Passes text on up to the first marker, which it returns and leaves unread. At the end it returns none."""
        whole, whole_or_begun = _patterns(markers)
        while True:
            match = (whole if self.ended else whole_or_begun).search(self.text)
            sink(self.take(match.start() if match else len(self.text)))
            if match and match[0] in markers:
                return match[0]
            if self.ended:
                return ""
            yield

    def before(self, pattern: re.Pattern[str], sink: Sink) -> Wait[str]:
        """The same, up to one character that the pattern matches."""
        while not (match := pattern.search(self.text)):
            sink(self.take(len(self.text)))
            if self.ended:
                return ""
            yield
        sink(self.take(match.start()))
        return match[0]

    def json(self, sink: Sink) -> Wait[None]:
        """Passes on the string, array or object that comes next, as far as its brackets go."""
        self.take((yield from self._visible(0)))
        depth = 0
        while (character := (yield from self.before(_STRUCTURE, sink))) not in "<`":
            sink(self.take(1))
            if character == '"':
                yield from self._string(sink)
            else:
                depth += 1 if character in "{[" else -1
            if depth <= 0:
                return

    def _string(self, sink: Sink) -> Wait[None]:
        """Models write raw line breaks in strings. Those are escaped."""
        while character := (yield from self.before(_IN_STRING, sink)):
            while character == "\\" and len(self.text) < 2 and not self.ended:
                yield
            taken = self.take(2 if character == "\\" else 1)
            sink(taken if character >= " " else _ESCAPES.get(taken, f"\\u{ord(taken):04x}"))
            if character == '"':
                return

    def _end_of(self, literal: str, or_cut: bool) -> Wait[int | None]:
        at = 0
        for character in "".join(literal.split()):
            at = yield from self._visible(at)
            if or_cut and at == len(self.text):
                break
            if not self.text.startswith(character, at):
                return None
            at += 1
        return at

    def _visible(self, at: int) -> Wait[int]:
        while not (match := _VISIBLE.search(self.text, at)):
            at = len(self.text)
            if self.ended:
                return at
            yield
        return match.start()


@functools.cache
def _patterns(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    whole = "|".join(map(re.escape, markers)) or "(?!)"
    starts = (re.escape(marker[:length]) + r"\Z" for marker in markers for length in range(1, len(marker)))
    return re.compile(whole), re.compile("|".join([whole, *starts]))
