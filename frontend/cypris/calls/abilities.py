"""Finds out what a chat template can show, by giving it small conversations. Many raise, and many just drop a turn."""

import re
from dataclasses import dataclass

from cypris.errors import BadRequestError
from cypris.text.chat_template import ChatTemplate
from cypris.text.content import Message

_MARK = re.compile(r"mark\d+x")
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}, "required": []}
_TOOLS = [{"type": "function", "function": {"name": "look", "description": "probing", "parameters": _PARAMETERS}}]


@dataclass(frozen=True)
class TemplateAbilities:
    tools: bool = False  # It describes them.
    system: bool = False  # It shows a first system turn, whatever follows.
    late_system: bool = False  # It shows later ones, in their places.
    calls: bool = False
    parallel: bool = False  # Several calls in one turn.
    results: bool = False  # Turns with the role "tool".


def probe(template: ChatTemplate, *, with_tools: bool, knows_format: bool) -> TemplateAbilities:
    """A template that does not know the format in use is not given calls, even if it could show them in another."""

    def render(*messages: Message) -> str:
        try:
            return template.render(
                list(messages), {"add_generation_prompt": True, "tools": _TOOLS if with_tools else None}
            )
        except BadRequestError:
            return ""

    def shows(*messages: Message) -> bool:
        return _MARK.findall(render(*messages)) == _MARK.findall(str(messages))

    system, user, reply = _turn("system", 0), _turn("user", 1), _turn("assistant", 2)
    late = shows(system, user, reply, _turn("system", 3), _turn("user", 4), _turn("developer", 5))
    calls = knows_format and shows(user, _calls(2), _result(2), _calls(3), _result(3))
    ending = [_calls(2) if calls else reply, _result(2)]
    results = knows_format and shows(user, *ending)
    return TemplateAbilities(
        tools=with_tools and "probing" in render(user),
        system="mark0x" in render(system, user, *ending * results),
        late_system=late,
        calls=calls,
        parallel=not calls or shows(user, _calls(2, 3), _result(2), _result(3)),
        results=results,
    )


def _turn(role: str, number: int) -> Message:
    return {"role": role, "content": f"mark{number}x"}


def _calls(*numbers: int) -> Message:
    calls = [
        {"id": f"{number:09}", "type": "function", "function": {"name": "look", "arguments": {"key": f"mark{number}x"}}}
        for number in numbers
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _result(number: int) -> Message:
    return _turn("tool", 10 + number) | {"tool_call_id": f"{number:09}"}
