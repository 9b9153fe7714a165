"""Collects a parser's pieces, without the whitespace that only separates a reply's parts."""

from cypris.calls.pieces import Answer, Arguments, CallEnd, CallStart, Piece, Reasoning
from cypris.calls.tools import Layout, new_call_id
from cypris.calls.xml_values import strict_json


class Writer:
    def __init__(self, layout: Layout) -> None:
        self._format = layout.calls
        self._is_mute = layout.tools.required  # Then all that is not a call is the start of one that was cut short.
        self._spaces = None if layout.tools.allowed else ""  # For rstrip. Space before a call is not answer.
        self._pieces: list[Piece] = []
        self._held = ""  # It goes out only if more of the same part follows.
        self._trims_start = False
        self._arguments: list[str] = []
        self.calls = self.finished_calls = 0

    def drain(self) -> list[Piece]:
        pieces, self._pieces = self._pieces, []
        return pieces

    def new_part(self, *, trimmed: bool) -> None:
        self._held, self._trims_start = "", trimmed

    def think(self, text: str) -> None:
        if text := self._trim(text, "\n"):
            self._pieces.append(Reasoning(text))

    def say(self, text: str) -> None:
        if not self._is_mute and (text := self._trim(text, self._spaces)):
            self._pieces.append(Answer(text))

    def end(self) -> None:
        if self._held and not self.calls:
            self._pieces.append(Answer(self._held))

    def start_call(self, name: str, written_id: str = "") -> None:
        self._pieces.append(CallStart(self.calls, new_call_id(self._format, written_id), name))
        self._held, self._arguments = "", []
        self.calls += 1

    def argue(self, text: str) -> None:
        if not text:
            return
        self._arguments.append(text)
        if self._pieces and isinstance(last := self._pieces[-1], Arguments):
            self._pieces[-1] = Arguments(last.index, last.text + text)
        else:
            self._pieces.append(Arguments(self.calls - 1, text))

    def end_call(self) -> None:
        """The call is finished only if its arguments are JSON."""
        try:
            strict_json("".join(self._arguments))
        except ValueError:
            return
        self._pieces.append(CallEnd(self.calls - 1))
        self.finished_calls += 1

    def _trim(self, text: str, spaces: str | None) -> str:
        if self._trims_start:
            text = text.lstrip("\n")
            self._trims_start = not text
        if not (body := text.rstrip(spaces)):
            self._held += text
            return ""
        shown, self._held = self._held + body, text[len(body) :]
        return shown
