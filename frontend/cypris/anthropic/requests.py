"""From a Messages body to a chat's."""

import re
from typing import Any

import msgspec

from cypris.anthropic.schema import Message, MessagesBody, ToolChoice
from cypris.bodies.decoding import Json
from cypris.errors import BadRequestError
from cypris.images.pictures import Content, joined
from cypris.openai.schema import ChatBody
from cypris.translation.chat import Chat, named_choice
from cypris.translation.packing import unpack

FIELD_NAMES = {"stop": "stop_sequences", "response_format": "output_config.format"}

_HOSTED_BLOCK = re.compile(r"\w+_tool_(use|result)")


def translate(body: MessagesBody, chat: Chat) -> ChatBody:
    for index, tool in enumerate(body.tools):
        _offer(chat, tool, f"tools[{index}]")
    chat.say("system", _content(chat, body.system, "system"))
    last_question = max((index for index, turn in enumerate(body.messages) if turn.role == "user"), default=0)
    for index, message in enumerate(body.messages):
        if message.clear_at != "next_user_message" or index > last_question:
            _add_message(chat, message, f"messages[{index}].content")
    if body.thinking.budget_tokens:
        chat.ignore("thinking.budget_tokens")
    shape, choice = body.output_config.format or body.output_format, _choice(body.tool_choice, chat)
    return chat.body(
        body.shared,
        max_tokens=body.max_tokens,
        stop=body.stop_sequences,
        tool_choice=choice,
        parallel_tool_calls=False if body.tool_choice.disable_parallel_tool_use else None,
        enable_thinking=body.thinking.type != "disabled",
        reasoning_effort=body.output_config.effort,
        response_format=shape and {"type": "json_schema", "json_schema": {"name": "reply", "schema": shape.schema}},
        continue_final_message=chat.ends_in_a_started_reply(),
    )


def _offer(chat: Chat, tool: Json, where: str) -> None:
    match tool.get("type") or "custom", tool:
        case "custom", {"name": str(name), "input_schema": dict(schema)}:
            function = {"name": name, "description": tool.get("description"), "strict": tool.get("strict")}
            chat.offer(function | {"parameters": schema}, where, "input_schema")
        case str(kind), _ if kind != "custom":  # Anthropic runs it, or only its models know its schema.
            chat.ignore(f"tools.{kind}")
        case _:
            raise BadRequestError(where, "a tool needs a name and an input_schema")


def _choice(choice: ToolChoice, chat: Chat) -> str | Json:
    if choice.type != "tool":
        return "required" if choice.type == "any" else choice.type
    if choice.name not in chat.tools:
        raise BadRequestError("tool_choice.name", "it must name one of the tools that have an input_schema")
    return named_choice(choice.name)


def _add_message(chat: Chat, message: Message, where: str) -> None:
    if not isinstance(message.content, list):
        chat.say(message.role, message.content or "")
        return
    texts = []
    for index, block in enumerate(message.content):
        if not _add_block(chat, message.role, block, f"{where}[{index}]"):
            texts.append(_block(chat, block, f"{where}[{index}]"))
    if texts:
        chat.say(message.role, joined(texts, "\n"))


def _add_block(chat: Chat, role: str, block: Json, where: str) -> bool:
    """False if it is none of the kinds that are more than text."""
    match role, block:
        case "assistant", {"type": "thinking", "thinking": str(text)}:
            chat.think(text or unpack(block.get("signature")))
        case "assistant", {"type": "redacted_thinking"}:
            pass
        case "assistant", {"type": "tool_use", "id": str(call_id), "name": str(name)}:
            chat.call(call_id, name, msgspec.json.encode(block.get("input") or {}).decode())
        case "user", {"type": "tool_result", "tool_use_id": str(call_id)}:
            result = _content(chat, chat.without_media(block.get("content")), f"{where}.content")
            chat.give_result(call_id, joined(["Error: ", result], "") if block.get("is_error") else result)
        case "system", {"type": "tool_addition", "tool": {"definition": dict(tool)}}:
            _offer(chat, tool, f"{where}.tool.definition")
        case "system", {"type": "tool_addition" | "tool_removal" as kind, "tool": {"name": str(name)}}:
            chat.say(role, _availability(name, kind == "tool_addition"))
        case _, {"type": str(kind)} if _HOSTED_BLOCK.fullmatch(kind):
            chat.ignore(f"messages.{kind}")
        case _:
            return False
    return True


def _content(chat: Chat, content: Any, where: str) -> Content:
    if isinstance(content, str | None):
        return content or ""
    if not isinstance(content, list):
        raise BadRequestError(where, "it must be a string or a list of blocks")
    return joined((_block(chat, block, f"{where}[{index}]") for index, block in enumerate(content)), "\n")


def _block(chat: Chat, block: Any, where: str) -> Content:
    match block:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": "document", "source": {"type": "text", "data": text} | {"type": "content", "content": text}}:
            return _titled(block, ("title", "context"), _content(chat, text, f"{where}.source.content"))
        case {"type": "search_result", "content": text}:
            return _titled(block, ("title", "source"), _content(chat, text, f"{where}.content"))
        case {"type": "tool_reference", "tool_name": str(name)}:
            return _availability(name, True)
        case {"type": "image"}:
            return [chat.picture(block, where)]
        case {"type": "document"}:
            raise BadRequestError(where, "this model takes no files: a document's source must be text or content")
    raise BadRequestError(
        where,
        "expected a text block with text, a user's tool_result with tool_use_id, or an assistant's tool_use with id "
        "and name or its thinking",
    )


def _titled(block: Json, headings: tuple[str, ...], content: Content) -> Content:
    return joined([*(block[name] for name in headings if isinstance(block.get(name), str)), content], "\n")


def _availability(name: str, available: bool) -> str:
    """The list of tools stays as it is: it opens the prompt, and a change would lose the cache."""
    return f"The tool {name} is {'now' if available else 'no longer'} available."
