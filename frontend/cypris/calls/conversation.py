"""Reshapes a conversation into one that its template can show.

Every change is made in place and depends on no later turn, so that one request's prompt starts the next one's.
"""

import json
from typing import Any

from cypris.calls import xml_values
from cypris.calls.abilities import TemplateAbilities
from cypris.calls.formats import CallFormat, Form, Thinking
from cypris.calls.tools import short_id
from cypris.text.content import Message

INSTRUCTING = ("system", "developer")
_DESCRIPTION = """# Tools

You can call these functions. Each line gives one's name, its purpose and a JSON schema of its arguments.

{tools}

To call a function, write this, with its name and your arguments:

{example}

You then get its result. When you need no function, answer in plain words."""


def adapt(messages: list[Message], tools: list[Message], calls: CallFormat, can: TemplateAbilities) -> list[Message]:
    if calls.short_ids:
        messages = list(map(_with_short_ids, messages))
    messages = [turn for exchange in _exchanges(messages) for turn in _shown(exchange, calls.forms[0], can)]
    if tools and not can.tools:
        messages = _with_description(messages, tools, calls.forms[0])
    return _placed(messages, can)


def with_thinking(message: Message, thinking: Thinking) -> Message:
    """A turn of calls in channels has room for only one text."""
    if not (thought := message.get("reasoning_content")):
        return message
    if thinking.answer and "tool_calls" in message and isinstance(message["content"], str):
        return message | {thinking.field: _joined(thought, message["content"]), "content": ""}
    return message | {thinking.field: thought}


def write_calls(form: Form, functions: list[Message]) -> str:
    written = []
    for function in functions:
        before, after = form.around(function["name"])
        written.append(before + _write_arguments(form, function["arguments"]) + after)
    return form.begin + form.between.join(written) + form.end


def _write_arguments(form: Form, arguments: dict[str, Any]) -> str:
    if form.body != "xml":
        return json.dumps(arguments, ensure_ascii=False)
    return "".join(
        f"{xml_values.OPENER}{name}>\n{xml_values.write_value(value)}\n{xml_values.CLOSER}\n"
        for name, value in arguments.items()
    )


def _with_short_ids(message: Message) -> Message:
    if "tool_calls" in message:
        return message | {"tool_calls": [call | {"id": short_id(call["id"])} for call in message["tool_calls"]]}
    return message | {"tool_call_id": short_id(message["tool_call_id"])} if message["role"] == "tool" else message


def _exchanges(messages: list[Message]) -> list[list[Message]]:
    """Each turn, with the results that follow it."""
    exchanges: list[list[Message]] = []
    for message in messages:
        if message["role"] == "tool" and exchanges and "tool_calls" in exchanges[-1][0]:
            exchanges[-1].append(message)
        else:
            exchanges.append([message])
    return exchanges


def _shown(exchange: list[Message], form: Form, can: TemplateAbilities) -> list[Message]:
    """Most formats have no ids, so results go in the order of their calls."""
    turn, *results = exchange
    calls = turn.get("tool_calls", [])
    places = {call["id"]: place for place, call in enumerate(calls)}
    results.sort(key=lambda result: places.get(result["tool_call_id"], len(calls)))
    if calls and not can.calls:
        written = write_calls(form, [call["function"] for call in calls])
        turn = {name: value for name, value in turn.items() if name != "tool_calls"}
        turn["content"] = _joined(turn["content"], written, separator=form.between[:1].strip(",;"))
    turns = [turn, *results]
    if can.calls and len(calls) > 1 and not can.parallel:
        turns = []
        for place, call in enumerate(calls):
            first = {"role": turn["role"], "content": ""} if place else turn
            turns += [first | {"tool_calls": [call]}, *results[place : place + 1]]
        turns += results[len(calls) :]
    return turns if can.results else list(map(_result_as_text, turns))


def _result_as_text(message: Message) -> Message:
    if message["role"] != "tool":
        return message
    return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>", "merges": True}


def _with_description(messages: list[Message], tools: list[Message], form: Form) -> list[Message]:
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = write_calls(form, [{"name": "function_name", "arguments": {"argument_name": "value"}}])
    description, first = _DESCRIPTION.format(tools=listed, example=example), messages[0]
    if first["role"] in INSTRUCTING:
        return [first | {"content": _joined(first["content"], description)}, *messages[1:]]
    return [{"role": "system", "content": description}, *messages]


def _placed(messages: list[Message], can: TemplateAbilities) -> list[Message]:
    """An instruction that cannot have its own turn joins a neighbour, since many templates want roles to alternate."""
    placed: list[tuple[Message, list[str]]] = []  # Each turn, with the texts that join it.
    open_to_next = False
    for message in messages:
        role, merges = message["role"], message.get("merges", False)
        last = placed[-1][0]["role"] if placed else ""
        if role in INSTRUCTING and not (can.late_system if placed else can.system):
            role, merges = last if last in ("tool", *INSTRUCTING) else "user", True
        if role == last and (merges or open_to_next) and not (role == message["role"] == "tool"):
            placed[-1][1].append(message["content"])
        else:
            placed.append(({name: value for name, value in message.items() if name != "merges"} | {"role": role}, []))
        open_to_next = merges
    return [turn | {"content": _joined(turn["content"], *texts)} for turn, texts in placed]


def _joined(*texts: str, separator: str = "\n\n") -> str:
    return separator.join(filter(None, texts))
