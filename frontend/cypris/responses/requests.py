"""From a Responses body and its items to a chat's body."""

import bisect
import re
from typing import Any

from msgspec.structs import replace

from cypris.bodies.decoding import Json
from cypris.errors import BadRequestError
from cypris.images.pictures import Content, joined
from cypris.openai.requests import chat_prompt
from cypris.openai.schema import ChatBody
from cypris.responses.schema import ResponsesBody
from cypris.responses.tools import Toolbox, custom_arguments, named_tool
from cypris.served_model import ServedModel
from cypris.translation.chat import Chat
from cypris.translation.packing import unpack

FIELD_NAMES = {"messages": "input", "max_tokens": "max_output_tokens", "response_format": "text.format"}

_SKIPPED_ITEM = re.compile(r"(?!function_|custom_)\w+_call(_output)?|mcp_\w+|configuration_update")


def translate(body: ResponsesBody, earlier: list[Json], items: list[Json], chat: Chat, toolbox: Toolbox) -> ChatBody:
    """The `earlier` items are those of the previous responses, whose instructions do not carry over."""
    toolbox.add(body.tools, "tools")
    chat.say("system", body.instructions or "")
    for item in earlier:
        _add_item(chat, toolbox, item, "previous_response_id")
    for index, item in enumerate(items):
        _add_item(chat, toolbox, item, f"input[{index}]")
    for name, value in {"reasoning.summary": body.reasoning.summary, "text.verbosity": body.text.verbosity}.items():
        if value:
            chat.ignore(name)
    return chat.body(
        body.shared,
        max_tokens=body.max_output_tokens,
        tool_choice=toolbox.choice(body.tool_choice),
        parallel_tool_calls=None if body.parallel_tool_calls else False,
        reasoning_effort=body.reasoning.effort,
        response_format=_response_format(body.text.format),
    )


def truncated(body: ChatBody, model: ServedModel) -> ChatBody:
    """Without the fewest early turns that leave room for the output, or for a quarter of the context.

    The system prompt stays, and so does the question that the first remaining turn answers.
    """
    messages, context = body.messages, model.max_model_len
    most = context - min(body.max_tokens or context, max(context // 4, 1))
    system = messages[:1] if messages[0]["role"] == "system" else []

    def cut_at(cut: int) -> ChatBody:
        asked = [turn for turn in messages[: cut + 1] if turn["role"] == "user"][-1:]
        return replace(body, messages=system + (asked if messages[cut]["role"] == "assistant" else []) + messages[cut:])

    def fits(chat: ChatBody) -> bool:
        return len(chat_prompt(chat, model).tokens) <= most

    cuts = [index for index, turn in enumerate(messages) if turn["role"] in ("user", "assistant")]
    if len(cuts) < 2 or fits(body):
        return body
    first_fitting = bisect.bisect_left(cuts, True, hi=len(cuts) - 1, key=lambda cut: fits(cut_at(cut)))
    return cut_at(cuts[first_fitting])


def _response_format(shape: Json | None) -> Json | None:
    if shape and shape.get("type") == "json_schema":
        return {"type": "json_schema", "json_schema": {name: shape[name] for name in shape if name != "type"}}
    return shape


def _add_item(chat: Chat, toolbox: Toolbox, item: Json, where: str) -> None:
    match item.get("type") or "message", item:
        case "message", {"role": "user" | "assistant" | "system" | "developer" as role}:
            chat.say("system" if role == "developer" else role, _content(chat, item, "content", where))
        case "agent_message", _:  # What one of Codex's agents tells another.
            chat.say("user", _content(chat, item, "content", where))
        case "reasoning", _:
            whole = _content(chat, item, "content", where) or unpack(item.get("encrypted_content"))
            if not isinstance(thought := whole or _content(chat, item, "summary", where), str):
                raise BadRequestError(where, "reasoning holds only text")
            chat.think(thought)
        case "function_call", {"call_id": str(call_id), "name": str(), "arguments": str(arguments)}:
            chat.call(call_id, named_tool(item).function_name, arguments)
        case "custom_tool_call", {"call_id": str(call_id), "name": str(), "input": str(text)}:
            chat.call(call_id, named_tool(item).function_name, custom_arguments(text))
        case (("function_call_output" | "custom_tool_call_output"), {"call_id": str(call_id)}):
            kept = {"output": chat.without_media(item.get("output"))}
            chat.give_result(call_id, _content(chat, kept, "output", where))
        case (("additional_tools" | "tool_search_output"), {"tools": list(tools)}):
            toolbox.add(tools, f"{where}.tools")
        case str(kind), _ if _SKIPPED_ITEM.fullmatch(kind):
            chat.ignore(f"input.{kind}")
        case _:
            raise BadRequestError(
                where,
                "expected a message with a role, reasoning, a function_call or custom_tool_call with call_id, name "
                "and its arguments or input, or the output of one with call_id",
            )


def _content(chat: Chat, item: Json, name: str, where: str) -> Content:
    if isinstance(content := item.get(name), str | None):
        return content or ""
    if not isinstance(content, list):
        raise BadRequestError(f"{where}.{name}", "it must be a string or a list of parts")
    return joined((_part(chat, part, f"{where}.{name}[{index}]") for index, part in enumerate(content)), "\n")


def _part(chat: Chat, part: Any, where: str) -> Content:
    match part:
        case {"type": "input_text" | "output_text" | "reasoning_text" | "summary_text" | "text", "text": str(text)}:
            return text
        case {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": "input_image" | "image_url" | "image"}:
            return [chat.picture(part, where)]
    raise BadRequestError(where, 'this model takes no files or audio; expected {"type": "input_text", "text": "..."}')
