"""A message's content, with its images, in the form that a template wants.

Up to the template, content is one string, in which each image is a mark that nobody can guess. So whatever reshapes
a conversation need not know of images. The rendered text has the same marks.
"""

import re
import secrets
from collections.abc import Callable
from typing import Any

from cypris.errors import BadRequestError

Message = dict[str, Any]
Render = Callable[[list[Message], dict[str, Any]], str]

_NONCE = secrets.token_hex(16)
IMAGE_MARK = re.compile(rf"{_NONCE}i(\d{{1,9}})i")

_PROBE = "probing"
_CALL = {"id": "0" * 9, "type": "function", "function": {"name": "look", "arguments": {}}}
_ASK, _REPLY = {"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}
# By role: the turns before and after one that is probed.
_AROUND: dict[str, tuple[list[Message], list[Message]]] = {
    "system": ([], [_ASK]),
    "user": ([], []),
    "assistant": ([_ASK], [_ASK]),
    "tool": ([_ASK, _REPLY | {"tool_calls": [_CALL]}], []),
}


def image_mark(index: int) -> str:
    return f"{_NONCE}i{index}i"


class ContentForms:
    """Some templates show only strings, some only lists of parts, and some differ by role. Trials tell."""

    def __init__(self, render: Render, source: str, placeholder: str | None, written: str) -> None:
        """`placeholder` is what the template may write for an image. `written` surrounds one that goes in a string."""
        self._render, self._placeholder, self._written = render, placeholder, written
        self._may_read_parts = bool(re.search(r"""['".]text\b""", source))
        self._needs_parts: dict[str, bool] = {}  # By role, once it is needed.
        self._shows_images: dict[str, bool] = {}

    def render(self, messages: list[Message], variables: dict[str, Any]) -> str:
        marks: list[str] = []  # Of the images that go as parts.
        text = self._render([self._shaped(message, marks) for message in messages], variables)
        if not marks or not self._placeholder:
            return text
        first, *others = text.split(self._placeholder)
        if len(others) != len(marks):
            raise misplaced(len(others), len(marks))
        return first + "".join(mark + after for mark, after in zip(marks, others, strict=True))

    def _shaped(self, message: Message, marks: list[str]) -> Message:
        content, role = message.get("content"), {"developer": "system"}.get(message["role"], message["role"])
        if not isinstance(content, str):
            return message
        role = role if role in _AROUND else "user"
        if _NONCE in content:
            if self._takes_image_parts(role):
                marks += [found[0] for found in IMAGE_MARK.finditer(content)]
                return message | {"content": _parts(content)}
            content = IMAGE_MARK.sub(lambda found: self._written.format(found[0]), content)
        if self._may_read_parts and self._takes_only_parts(role):
            content = [{"type": "text", "text": content}]
        return message | {"content": content}

    def _takes_only_parts(self, role: str) -> bool:
        if role not in self._needs_parts:
            shows_string = _PROBE in self._try(role, _PROBE)
            self._needs_parts[role] = not shows_string and _PROBE in self._try(role, _parts(_PROBE))
        return self._needs_parts[role]

    def _takes_image_parts(self, role: str) -> bool:
        if not self._placeholder or not self._may_read_parts:
            return False
        if role not in self._shows_images:
            text = self._try(role, _parts(f"{_PROBE}{image_mark(0)}" * 2))
            self._shows_images[role] = text.count(self._placeholder) == text.count(_PROBE) == 2
        return self._shows_images[role]

    def _try(self, role: str, content: Any) -> str:
        before, after = ([self._shaped(turn, []) for turn in turns] for turns in _AROUND[role])
        turn = {"role": role, "content": content} | ({"tool_call_id": _CALL["id"]} if role == "tool" else {})
        try:
            return self._render([*before, turn, *after], {"add_generation_prompt": True})
        except BadRequestError:
            return ""


def misplaced(shown: int, given: int) -> BadRequestError:
    problem = f"the chat template shows {shown} images where they have {given}"
    return BadRequestError("messages", f"{problem}: move the images to a user's turn, or see --chat-template")


def _parts(content: str) -> list[Message]:
    """`split` puts the images' indices between the texts."""
    pieces = enumerate(IMAGE_MARK.split(content))
    return [{"type": "image"} if place % 2 else {"type": "text", "text": text} for place, text in pieces if text]
