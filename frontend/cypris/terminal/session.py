"""Reads turns from a person or a pipe, and prints the replies as they come."""

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from cypris.terminal.escapes import printable
from cypris.terminal.remote import Remote, RemoteError

CLEAR = "/clear"
FAINT = "\x1b[2m{}\x1b[0m"


@dataclass
class Completer:
    remote: Remote
    fields: dict[str, Any]  # Of every request.
    help = "Ctrl-C stops a reply, and Ctrl-D leaves."

    def answer(self, text: str) -> None:
        self._show("completions", {"prompt": text}, [])

    def _show(self, route: str, body: dict[str, Any], reply: list[str]) -> None:
        """`reply` collects the answer, also if that is cut short. Reasoning goes to stderr, so a pipe gets none."""
        finish, is_thinking = None, False
        try:
            with contextlib.closing(self.remote.stream(route, self.fields | body)) as pieces:
                for piece in pieces:
                    finish = piece.finish_reason or finish
                    if piece.reasoning:
                        is_thinking = True
                        _think(piece.reasoning)
                    if piece.content:
                        if is_thinking:
                            is_thinking = False
                            _think("\n\n")
                        reply.append(piece.content)
                        print(printable(piece.content), end="", flush=True)
        finally:
            if is_thinking:
                _think("\n")
            if reply or finish:
                print(flush=True)
        if finish == "length" and "max_tokens" not in self.fields:
            _note("The reply was cut short: the context is full.")


@dataclass
class Chat(Completer):
    system_prompt: str | None = None
    history: list[dict[str, str]] = field(default_factory=list)
    help = f"Ctrl-C stops a reply, {CLEAR} forgets the conversation, and Ctrl-D leaves."

    def answer(self, text: str) -> None:
        if text.strip() == CLEAR:
            self.history.clear()
            return
        system = [{"role": "system", "content": self.system_prompt}] if self.system_prompt else []
        question, reply = {"role": "user", "content": text}, list[str]()
        try:
            self._show("chat/completions", {"messages": [*system, *self.history, question]}, reply)
        except RemoteError as error:
            if error.code == "context_length_exceeded" and self.history:
                raise RemoteError(f"{error}. The conversation fills the context: {CLEAR} starts a new one") from None
            raise
        finally:
            if reply:
                self.history += [question, {"role": "assistant", "content": "".join(reply)}]


def converse(client: Completer) -> None:
    """With a person: neither an error nor Ctrl-C ends the session."""
    with contextlib.suppress(ImportError):
        import readline  # Importing it gives input() line editing and history.

        if sys.stdout.isatty():
            readline.parse_and_bind("set enable-bracketed-paste on")  # Pasted lines are one turn.
    _note(f"Talking to {client.fields['model']} at {client.remote.url}. {client.help}")
    while True:
        try:
            if (text := _ask()).strip():
                client.answer(text)
        except (RemoteError, UnicodeError) as error:
            _note(f"Error: {error}")
        except KeyboardInterrupt:
            _note("")
        except EOFError:
            return _note("")


def piped_turns() -> Iterator[str]:
    return (line.rstrip("\r\n") for line in sys.stdin if line.strip())


def _ask() -> str:
    if sys.stdout.isatty():
        return input("> ")
    print("> ", end="", file=sys.stderr, flush=True)
    return input()


def _think(text: str) -> None:
    print((FAINT if sys.stderr.isatty() else "{}").format(printable(text)), end="", file=sys.stderr, flush=True)


def _note(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)
