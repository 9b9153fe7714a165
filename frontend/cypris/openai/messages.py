"""Messages as templates expect them. History is rendered whatever state it is in."""

import re
from typing import Any

import msgspec

from cypris.errors import BadRequestError

Message = dict[str, Any]

CUSTOM_ARGUMENT = "input"
# Claude Code opens its system prompt with this line, which differs in every request. Gateways pass it on.
_CHANGING_METADATA = re.compile(r"\Ax-anthropic-billing-header:[^\n]*\n*")
_RESULT_ROLES = ("tool", "function")


def plain_message(message: Message, where: str) -> Message:
    """Its content is a string, and each of its calls has an id, a name and an object of arguments."""
    role, content = message.get("role"), message.get("content")
    if not isinstance(role, str) or not re.fullmatch(r"[\w .-]{1,64}", role):
        raise BadRequestError(f"{where}.role", "it must be a name such as system, user or assistant")
    plain = {name: value for name, value in message.items() if value not in (None, []) and name != "tool_calls"}
    thoughts = [message.get("reasoning_content") or message.get("reasoning")]
    if isinstance(content, list):
        if role in _RESULT_ROLES:
            content = list(map(without_media, content))
        parts = [_read_part(part, f"{where}.content[{index}]") for index, part in enumerate(content)]
        content = "\n".join(text for is_thought, text in parts if not is_thought)
        thoughts += [text for is_thought, text in parts if is_thought]
    elif role in _RESULT_ROLES and not isinstance(content, str | None):
        content = msgspec.json.encode(content).decode()
    if not isinstance(content, str | None):
        raise BadRequestError(f"{where}.content", "it must be a string or a list of text parts")
    plain["content"] = content or ""
    plain.pop("reasoning_content", None)
    if thought := "\n".join(one for one in thoughts if one and isinstance(one, str)):
        plain["reasoning_content"] = thought
    if role in ("system", "developer"):
        plain["content"] = _CHANGING_METADATA.sub("", plain["content"])
    elif role in _RESULT_ROLES:
        plain |= {"role": "tool", "tool_call_id": str(message.get("tool_call_id") or "")}
    elif calls := _calls(message):
        plain["tool_calls"] = calls
    return plain


def without_media(part: Any) -> Any:
    """A part of a tool's result. Agents send their history again and again, so to refuse one would end the session."""
    if kind := _media_kind(part):
        return {"type": "text", "text": f"[{kind.capitalize()} left out: this model reads only text.]"}
    return part


def media_left_out(parts: Any) -> list[str]:
    """What the header of ignored fields calls them."""
    return [f"tool_result.{kind}" for kind in map(_media_kind, parts if isinstance(parts, list) else []) if kind]


def skipped_media(messages: list[Message]) -> list[str]:
    results = (message.get("content") for message in messages if message.get("role") in _RESULT_ROLES)
    return list(dict.fromkeys(name for parts in results for name in media_left_out(parts)))


def _media_kind(part: Any) -> str | None:
    """In any of the three APIs."""
    match part:
        case {"type": "image" | "image_url" | "input_image"}:
            return "image"
        case {"type": "file" | "input_file"} | {"type": "document", "source": {"type": "base64" | "url" | "file"}}:
            return "file"
        case {"type": "input_audio"}:
            return "audio"
    return None


def _read_part(part: Any, where: str) -> tuple[bool, str]:
    """Whether it is reasoning, and its text."""
    match part:
        case str(text) | {"type": "text" | "input_text" | "output_text", "text": str(text)}:
            return False, text
        case {"type": "refusal", "refusal": str(text)}:
            return False, text
        case {"type": "thinking", "thinking": str(text)} | {"type": "reasoning", "text": str(text)}:
            return True, text
    raise BadRequestError(where, 'this model takes only text parts: {"type": "text", "text": "..."}')


def _calls(message: Message) -> list[Message]:
    given = message.get("tool_calls") or [{"function": message.get("function_call")}]
    calls = []
    for call in given if isinstance(given, list) else []:
        match call:
            case {"function": {"name": str(name)} as function}:
                arguments = _arguments(function.get("arguments"))
            case {"custom": {"name": str(name), "input": text}}:
                arguments = {CUSTOM_ARGUMENT: text}
            case _:
                continue
        function = {"name": name, "arguments": arguments}
        calls.append({"id": str(call.get("id") or ""), "type": "function", "function": function})
    return calls


def _arguments(given: Any) -> dict[str, Any]:
    """Keys keep their order, which is the order that the model wrote and the prefix cache holds."""
    if isinstance(given, dict) or not given:
        return given or {}
    try:
        return msgspec.json.decode(given, type=dict[str, Any])
    except (TypeError, ValueError, RecursionError):
        return {"invalid_arguments": given}
