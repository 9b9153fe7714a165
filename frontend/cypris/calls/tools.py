"""The tools that a request offers, and what is expected of its reply, in no dialect's words."""

import hashlib
import re
import secrets
from dataclasses import dataclass, field
from typing import Any, Literal

from cypris.calls.formats import CallFormat, Thinking

Opening = Literal["start", "thinking", "answer"]  # Where in the reply the prompt leaves the model.

SHORT_ID = "[a-zA-Z0-9]{9}"
_HOLDS_SHORT_ID = re.compile(f"(?:call_[0-9a-f]{{24}}_)?({SHORT_ID})")


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: dict[str, Any]
    strict: bool
    field: str  # What errors call its parameters.

    def for_template(self) -> dict[str, Any]:
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}


@dataclass(frozen=True)
class ToolUse:
    shown: list[Tool] = field(default_factory=list)  # The prompt stays the same when a request narrows the choice.
    allowed: dict[str, Tool] = field(default_factory=dict)
    required: bool = False
    parallel: bool | None = None

    @property
    def enforced(self) -> bool:
        narrowed = len(self.allowed) < len(self.shown)
        return self.required or narrowed or any(tool.strict for tool in self.allowed.values())


@dataclass(frozen=True)
class Layout:
    """What a reply may consist of. The parser reads this, and the grammar enforces it."""

    thinking: Thinking | None
    opening: Opening
    calls: CallFormat
    tools: ToolUse
    marker_tokens: frozenset[int] = frozenset()  # The parser must see them, even if they are special.
    most_calls: int | None = None  # The parser stops after a sole one, and any grammar at this many.
    continues: bool = False  # The reply goes on from the client's text, so the line breaks that start it count.
    constrained: bool = False  # The answer follows a grammar, so nothing within it is a call.

    @property
    def has_grammar(self) -> bool:
        return self.constrained or self.tools.enforced


def new_call_id(calls: CallFormat, written: str) -> str:
    """It carries any id that the model has `written`, for the next prompt. Alone, that one might not be unique."""
    unique = f"call_{secrets.token_hex(12)}"
    if re.fullmatch(SHORT_ID, written):
        return f"{unique}_{written}"
    return short_id(unique) if calls.short_ids else unique


def short_id(given: str) -> str:
    """The same for the same id, so that a conversation's prompt stays the same."""
    if match := _HOLDS_SHORT_ID.fullmatch(given):
        return match[1]
    return hashlib.sha256(given.encode()).hexdigest()[:9]
