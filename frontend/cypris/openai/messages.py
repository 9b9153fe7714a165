"""Messages as templates expect them. History is rendered whatever state it is in."""

import re
from typing import Any

import msgspec

from cypris.errors import BadRequestError
from cypris.images.pictures import Content, Picture, joined
from cypris.openai.media import RESULT_ROLES, media_kind, without_media
from cypris.text.content import Message
from cypris.text.template_process import MOST_CHARACTERS
from cypris_proto.description import Abilities

CUSTOM_ARGUMENT = "input"
# Claude Code opens its system prompt with this line, which differs in every request. Gateways pass it on.
_CHANGING_METADATA = re.compile(r"\Ax-anthropic-billing-header:[^\n]*\n*")
TEXT_ONLY = Abilities()


def plain_message(message: Message, where: str, abilities: Abilities = TEXT_ONLY) -> Message:
    """Each of its calls has an id, a name and an object of arguments.

    Its content is a string, or with pictures a list of text parts and processed images.
    """
    role, content = message.get("role"), message.get("content")
    if not isinstance(role, str) or not re.fullmatch(r"[\w .-]{1,64}", role):
        raise BadRequestError(f"{where}.role", "it must be a name such as system, user or assistant")
    plain = {name: value for name, value in message.items() if value not in (None, []) and name != "tool_calls"}
    thoughts = [message.get("reasoning_content") or message.get("reasoning")]
    if isinstance(content, list):
        if role in RESULT_ROLES:
            content = [without_media(part, abilities) for part in content]
        parts = [_read_part(part, f"{where}.content[{index}]", abilities) for index, part in enumerate(content)]
        content = joined((piece for is_thought, piece in parts if not is_thought), "\n")
        thoughts += [text for is_thought, text in parts if is_thought]
    elif role in RESULT_ROLES and not isinstance(content, str | None):
        content = msgspec.json.encode(content).decode()
    elif not isinstance(content, str | None):
        raise BadRequestError(f"{where}.content", "it must be a string or a list of parts")
    plain["content"] = _for_template(content or "")
    plain.pop("reasoning_content", None)
    if thought := "\n".join(one for one in thoughts if one and isinstance(one, str)):
        plain["reasoning_content"] = thought
    if role in ("system", "developer") and isinstance(plain["content"], str):
        plain["content"] = _CHANGING_METADATA.sub("", plain["content"])
    elif role in RESULT_ROLES:
        plain |= {"role": "tool", "tool_call_id": str(message.get("tool_call_id") or "")}
    elif calls := _calls(message):
        plain["tool_calls"] = calls
    return plain


def check_arguments_size(messages: list[Message]) -> None:
    """They are JSON within strings, which the limits on a body's shape do not see. More would not fit in a prompt."""
    functions = (call.get("function") for message in messages for call in _given_calls(message))
    given = (function.get("arguments") for function in functions if isinstance(function, dict))
    if sum(len(text) for text in given if isinstance(text, str)) > MOST_CHARACTERS:
        raise BadRequestError("messages", f"their calls' arguments are longer than the limit of {MOST_CHARACTERS}")


def written_text(plain: Message) -> str:
    """Of a plain message."""
    content = plain["content"]
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def _for_template(content: Content) -> str | list[dict[str, Any]]:
    if isinstance(content, str):
        return content
    return [
        {"type": "text", "text": piece} if isinstance(piece, str) else {"type": "image", "image": piece.processed}
        for piece in content
    ]


def _read_part(part: Any, where: str, abilities: Abilities) -> tuple[bool, str | Picture]:
    """Whether it is reasoning, and its text or picture."""
    match part:
        case Picture():
            return False, part
        case str(text) | {"type": "text" | "input_text" | "output_text", "text": str(text)}:
            return False, text
        case {"type": "refusal", "refusal": str(text)}:
            return False, text
        case {"type": "thinking", "thinking": str(text)} | {"type": "reasoning", "text": str(text)}:
            return True, text
    if media_kind(part) == "image":
        raise BadRequestError(where, f"{abilities.why_no_images}; send only text parts")
    others = " and image_url parts" if abilities.images else ""
    raise BadRequestError(where, f'this model takes only text parts{others}: {{"type": "text", "text": "..."}}')


def _given_calls(message: Message) -> list[Message]:
    given = message.get("tool_calls") or [{"function": message.get("function_call")}]
    return [call for call in given if isinstance(call, dict)] if isinstance(given, list) else []


def _calls(message: Message) -> list[Message]:
    calls = []
    for call in _given_calls(message):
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
