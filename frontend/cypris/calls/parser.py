"""The one parser of replies, streamed or not. Whatever is not thinking or a call is answer."""

import re

from cypris.calls.bodies import NAME_CHARACTERS, CallReader
from cypris.calls.formats import Form
from cypris.calls.pieces import Piece
from cypris.calls.scanner import Scanner, Wait
from cypris.calls.tools import Layout
from cypris.calls.writer import Writer

_MESSAGE, _MESSAGE_ENDS = "<|message|>", ("<|end|>", "<|call|>", "<|start|>", "<|channel|>")
_HEADER_STARTS = ("<|channel|>", "<|start|>", "to=")
_RECIPIENT = re.compile(rf"to=(?:functions\.)?([{NAME_CHARACTERS}]+)")


class Parser:
    def __init__(self, layout: Layout) -> None:
        self._layout, self._scan, self._out = layout, Scanner(), Writer(layout)
        self._reader = CallReader(self._scan, self._out, layout)
        self._seen: list[str] = []
        self._steps = self._reply()
        self.thinking = layout.opening == "thinking"
        self.thoughts = 0  # Those that are over.

    @property
    def called(self) -> bool:
        return 0 < self._out.calls == self._out.finished_calls

    @property
    def done(self) -> bool:
        """The one call that is allowed has been made, and further text is ignored."""
        return self._layout.most_calls == 1 and self._out.finished_calls > 0

    def push(self, text: str, *, last: bool = False) -> list[Piece]:
        self._seen.append(text)
        self._scan.text += text
        self._scan.ended = last
        next(self._steps, None)
        return self._out.drain()

    def __copy__(self) -> "Parser":
        """A generator cannot be copied, but the same text leads to the same state."""
        twin = Parser(self._layout)
        twin.push("".join(self._seen))
        return twin

    def _reply(self) -> Wait[None]:
        thinking, opening = self._layout.thinking, self._layout.opening
        if thinking and thinking.answer:
            yield from self._channels()
        else:
            if thinking and (self.thinking or (opening == "start" and (yield from self._scan.accept(thinking.opener)))):
                self._scan.take(len((yield from self._thought((thinking.closer,)))))
            yield from self._answer()
        if not self.done:
            yield from self._scan.until((), self._out.say)
            self._out.end()

    def _thought(self, ends: tuple[str, ...]) -> Wait[str]:
        self._out.new_part(trimmed=not (self.thinking and self._layout.continues))
        self.thinking = True
        end = yield from self._scan.until(ends, self._out.think)
        self._out.new_part(trimmed=True)
        self.thinking, self.thoughts = False, self.thoughts + 1
        return end

    def _answer(self) -> Wait[None]:
        layout, scan, out = self._layout, self._scan, self._out
        forms = layout.calls.forms if layout.tools.allowed else ()
        openers = () if layout.constrained else tuple(form.opener for form in forms if form.opener)
        yield from self._calls(forms)
        while self._may_call() and (opener := (yield from scan.until(openers, out.say))):
            if not (yield from self._calls(forms)):
                out.say(scan.take(len(opener)))

    def _may_call(self) -> bool:
        return self._layout.most_calls != 1 or not self._out.calls

    def _calls(self, forms: tuple[Form, ...]) -> Wait[bool]:
        """Reads the calls that come next, in the first form that fits. If there are none, it leaves the text unread."""
        scan, before = self._scan, self._out.calls
        for form in forms:
            lead = form.begin
            while self._may_call() and (yield from self._call(form, lead)):
                yield from scan.accept(form.tail, or_cut=True)
                lead = "" if (yield from scan.peek()) == "{" else form.between
            if self._out.calls > before:
                yield from scan.accept(form.end, or_cut=True)
                return True
        return False

    def _call(self, form: Form, lead: str) -> Wait[bool]:
        self._scan.checkpoint()
        if (yield from self._scan.accept(lead + form.head)) and (yield from self._reader.read(form)):
            return True
        self._scan.rewind()
        return False

    def _channels(self) -> Wait[None]:
        """Harmony: a series of messages, each with a header that says what it is."""
        scan, out = self._scan, self._out
        if self._layout.opening == "start":
            end = yield from self._message()
        elif self._layout.opening == "answer":
            end = yield from scan.until(_MESSAGE_ENDS, out.say)
        else:
            end = yield from self._thought(_MESSAGE_ENDS)
        while end and self._may_call():
            if end not in _HEADER_STARTS:
                scan.take(len(end))
            end = yield from self._message()

    def _message(self) -> Wait[str]:
        """Returns the marker that ends it."""
        scan, out = self._scan, self._out
        header = yield from self._header()
        if recipient := _RECIPIENT.search(header):
            if not (yield from self._reader.json_arguments(recipient[1])):
                out.say(header)
            elif not self._may_call():
                return ""
        elif "<|channel|>analysis" in header:
            return (yield from self._thought(_MESSAGE_ENDS))
        return (yield from scan.until(() if self._layout.constrained else _MESSAGE_ENDS, out.say))

    def _header(self) -> Wait[str]:
        """It is empty if the model wrote none. One that never ends is kept as text."""
        scan, parts = self._scan, list[str]()
        for start in _HEADER_STARTS:
            if (yield from scan.comes(start)):
                if (yield from scan.until((_MESSAGE,), parts.append)):
                    return "".join(parts) + scan.take(len(_MESSAGE))
                self._out.say("".join(parts))
                break
        return ""
