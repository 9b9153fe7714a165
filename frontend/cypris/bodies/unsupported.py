"""Fields that other servers honour and this one does not.

Ignoring one would give a wrong answer with a success status, so each is refused unless it is switched
off: UIs send every field on every request.
"""

from collections.abc import Container
from typing import Any

from cypris.errors import BadRequestError

EMPTY: tuple[Any, ...] = (0, "", [], {})  # 0 equals False.

_LACKING = ("chat_template", "suffix")

OFF_VALUES: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys([*_LACKING, "tools", "functions"], EMPTY),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
}


def refuse_unsupported(fields: dict[str, Any], honoured: Container[str] = ()) -> None:
    """`honoured` are the route's own fields: only chats have tools."""
    for name, value in fields.items():
        if name in honoured or (name == "tools" and fields.get("tool_choice") == "none"):
            continue
        if name in OFF_VALUES and value not in OFF_VALUES[name]:
            cause = "this release does not support it" if name in _LACKING else "only chats take it"
            raise BadRequestError(name, f"{cause}; leave it out or switch it off")
