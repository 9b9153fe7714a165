"""From OpenAI's tools and tool_choice, or the older functions and function_call, to a request's use of tools."""

import re
from typing import Any

from cypris.calls.bodies import NAME_CHARACTERS
from cypris.calls.tools import Tool, ToolUse
from cypris.errors import BadRequestError
from cypris.openai.messages import CUSTOM_ARGUMENT
from cypris.openai.schema import ChatBody

MOST_TOOLS = 1024
LONGEST_NAME = 128

_NAME = re.compile(f"[{NAME_CHARACTERS}]{{1,{LONGEST_NAME}}}")
_TEXT_INPUT = {"type": "object", "properties": {CUSTOM_ARGUMENT: {"type": "string"}}, "required": [CUSTOM_ARGUMENT]}


def is_legacy(body: ChatBody) -> bool:
    return bool(body.functions and not body.tools)


def skipped_tools(body: ChatBody) -> list[str]:
    """Those that OpenAI would run itself, such as web search."""
    return [f"tools.{index}" for index, tool in enumerate(body.tools) if not _is_callable(tool)]


def without_hosted(tools: list[Any]) -> list[Any]:
    return [tool for tool in tools if not isinstance(tool, dict) or _is_callable(tool)]


def custom_names(body: ChatBody) -> set[str]:
    return {str(_inner(tool).get("name")) for tool in body.tools if tool.get("type") == "custom"}


def read_tool_use(body: ChatBody) -> ToolUse:
    legacy = is_legacy(body)
    field, given = ("functions", body.functions) if legacy else ("tools", body.tools)
    choice_field = "tool_choice" if body.tool_choice else "function_call"
    if (choice := body.tool_choice or body.function_call or "auto") == "none" or (choice == "auto" and not given):
        return ToolUse()
    if len(given) > MOST_TOOLS:
        raise BadRequestError(field, f"the most is {MOST_TOOLS}")
    read = [_read_tool(tool, f"{field}[{index}]") for index, tool in enumerate(given) if _is_callable(tool)]
    tools = {tool.name: tool for tool in read}
    names, required, is_single = _read_choice(choice, list(tools), choice_field)
    if unknown := [name for name in names if not isinstance(name, str) or name not in tools]:
        raise BadRequestError(choice_field, f"{str(unknown[0])[:LONGEST_NAME]!r} is not among the {field}")
    if required and not names:
        raise BadRequestError(choice_field, f"it requires a call, so {field} must offer a function")
    shown = list(tools.values()) if names else []
    parallel = False if legacy or is_single else body.parallel_tool_calls
    return ToolUse(shown, {name: tools[name] for name in names}, required, parallel)


def _read_choice(choice: str | dict[str, Any], offered: list[str], field: str) -> tuple[list[Any], bool, bool]:
    """The names that are allowed, whether a call is required, and whether only one is."""
    if isinstance(choice, str) and choice in ("auto", "required", "any"):
        return offered, choice != "auto", False
    match choice if isinstance(choice, str) else _inner(choice):
        case {"mode": "auto" | "required" as mode, "tools": list(listed)}:
            names = [_inner(one).get("name") if isinstance(one, dict) else one for one in without_hosted(listed)]
            return names, mode == "required", False
        case {"name": name}:
            return [name], True, True
    raise BadRequestError(field, 'it must be "none", "auto", "required", a named function or allowed_tools')


def _is_callable(tool: dict[str, Any]) -> bool:
    return tool.get("type") in (None, "function", "custom")


def _inner(tagged: dict[str, Any]) -> dict[str, Any]:
    """The object that its type names. Some clients put those members beside the type."""
    inner = tagged.get(str(tagged.get("type") or "function"))
    return inner if isinstance(inner, dict) else tagged


def _read_tool(tool: dict[str, Any], where: str) -> Tool:
    if (inner := _inner(tool)) is not tool:
        where += f".{tool.get('type') or 'function'}"
    name, description = inner.get("name"), inner.get("description") or ""
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise BadRequestError(f"{where}.name", f"it must be 1 to {LONGEST_NAME} letters, digits or any of _-.:/@+")
    if not isinstance(description, str):
        raise BadRequestError(f"{where}.description", "it must be a string")
    if tool.get("type") == "custom":
        return Tool(name, description + _grammar_note(inner.get("format")), _TEXT_INPUT, False, where)
    if not isinstance(parameters := inner.get("parameters") or {"type": "object", "properties": {}}, dict):
        raise BadRequestError(f"{where}.parameters", "it must be a JSON schema, which is an object")
    return Tool(name, description, parameters, inner.get("strict") is True, f"{where}.parameters")


def _grammar_note(given: Any) -> str:
    match given:
        case {"grammar": {"syntax": str(syntax), "definition": str(definition)}}:
            return f"\n\nThe {CUSTOM_ARGUMENT} must follow this {syntax} grammar:\n{definition}"
    return ""
