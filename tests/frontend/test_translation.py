"""What Messages and Responses bodies become, and the parts of their replies that a server shows only with time."""

import asyncio
import json
import random
import re

import pytest

from cypris.anthropic import requests as messages
from cypris.anthropic.schema import MessagesBody
from cypris.grammar.lark_regex import as_regex
from cypris.responses import requests as responses
from cypris.responses.schema import ResponsesBody
from cypris.responses.store import Conversation
from cypris.responses.tools import InputReader, Toolbox
from cypris.translation.body import read_translated
from cypris.translation.chat import Chat


def text(words, kind="text"):
    return {"type": kind, "text": words}


def call(call_id, name, arguments):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def from_messages(**fields):
    body, ignored = read_translated(json.dumps(fields).encode(), MessagesBody)
    return messages.translate(body, chat := Chat(ignored, {})), chat.headers()


def from_responses(**fields):
    body, ignored = read_translated(json.dumps(fields).encode(), ResponsesBody)
    return responses.translate(body, [], body.items(), chat := Chat(ignored, {}), Toolbox(chat)), chat.headers()


def test_blocks_become_turns():
    document = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "Milk"}}
    late_tool = {"type": "tool_definition", "definition": {"name": "late", "input_schema": {}}}
    reply = [
        {"type": "thinking", "thinking": "Hm.", "signature": "another server's"},
        {"type": "redacted_thinking", "data": "..."},
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}},
        text("Looking."),
        {"type": "tool_use", "id": "1", "name": "read", "input": {"path": "a"}},
    ]
    result = {"type": "tool_result", "tool_use_id": "1", "is_error": True, "content": [text("No"), document]}
    body, headers = from_messages(
        system=[text("Be brief.")],
        messages=[
            {"role": "user", "content": "Hello"},
            {"role": "user", "content": [document, text("Buy?")]},
            {"role": "system", "content": "Only now", "clear_at": "next_user_message"},
            {"role": "assistant", "content": reply},
            {"role": "user", "content": [text("Go on."), result]},
            {"role": "system", "content": [{"type": "tool_addition", "tool": late_tool}, text("Late")]},
        ],
        tool_choice={"type": "any", "disable_parallel_tool_use": True},
        thinking={"type": "enabled", "budget_tokens": 1024},
        top_k=5,
        n=2,
    )
    calls = [call("1", "read", '{"path":"a"}')]
    assert body.messages == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Hello\n\nNotes\nMilk\nBuy?"},
        {"role": "assistant", "content": "Looking.", "reasoning_content": "Hm.", "tool_calls": calls},
        {"role": "tool", "content": "Error: No\nNotes\nMilk", "tool_call_id": "1"},
        {"role": "user", "content": "Go on."},
        {"role": "system", "content": "Late"},
    ]
    assert [tool["function"]["name"] for tool in body.tools] == ["late"]
    assert (body.tool_choice, body.parallel_tool_calls, body.enable_thinking) == ("required", False, True)
    assert (body.top_k, body.n) == (5, 1)
    assert list(headers.values()) == ["n, messages.server_tool_use, thinking.budget_tokens"]


def test_items_become_turns():
    recursive = {"type": "grammar", "syntax": "lark", "definition": 'start: "(" start ")" | "x"'}
    body, headers = from_responses(
        instructions="Be brief.",
        tools=[
            {
                "type": "namespace",
                "name": "mcp__git__",
                "tools": [{"type": "custom", "name": "log", "format": recursive}],
            }
        ],
        tool_choice={"type": "custom", "name": "log"},
        input=[
            {"role": "developer", "content": "Use git."},
            {"role": "user", "content": [text("a", "input_text"), text("b", "input_text")]},
            {"type": "reasoning", "summary": [text("Hm.", "summary_text")], "encrypted_content": "another server's"},
            {"type": "web_search_call", "id": "ws_1"},
            {"type": "message", "role": "assistant", "content": [text("Looking.", "output_text")]},
            {"type": "custom_tool_call", "call_id": "1", "namespace": "mcp__git__", "name": "log", "input": "(x)"},
            {"type": "function_call", "call_id": "2", "namespace": "functions", "name": "wait", "arguments": "{"},
            {"type": "custom_tool_call_output", "call_id": "1", "output": "Done"},
            {"role": "developer", "content": "Late"},
        ],
    )
    calls = [call("1", "mcp__git__log", '{"input":"(x)"}'), call("2", "wait", "{")]
    assert body.messages == [
        {"role": "system", "content": "Be brief.\n\nUse git."},
        {"role": "user", "content": "a\nb"},
        {"role": "assistant", "content": "Looking.", "reasoning_content": "Hm.", "tool_calls": calls},
        {"role": "tool", "content": "Done", "tool_call_id": "1"},
        {"role": "system", "content": "Late"},
    ]
    assert body.tool_choice["function"]["name"] == body.tools[0]["function"]["name"] == "mcp__git__log"
    assert list(headers.values()) == ["tools.format, input.web_search_call"]


def test_media_in_a_result_is_left_out_and_reported():
    media = [{"type": "image", "source": {}}, {"type": "document", "source": {"type": "base64"}}]
    result = {"type": "tool_result", "tool_use_id": "1", "content": [text("Read."), *media]}
    parts = [text("Read.", "input_text"), {"type": "input_image"}, {"type": "input_file"}]
    for body, headers in (
        from_messages(messages=[{"role": "assistant", "content": None}, {"role": "user", "content": [result] * 2}]),
        from_responses(input=[{"type": "function_call_output", "call_id": "1", "output": parts}]),
    ):
        assert re.fullmatch(r"Read.\n\[Image left out.*\]\n\[File left out.*\]", body.messages[0]["content"])
        assert list(headers.values()) == ["tool_result.image, tool_result.file"]


def test_a_hosted_tool_is_skipped_among_the_allowed_ones():
    tools = [{"type": "web_search"}, {"type": "function", "name": "read"}]
    body, _ = from_responses(input="Hi", tools=tools, tool_choice={"type": "allowed_tools", "tools": tools})
    assert [tool["function"]["name"] for tool in body.tool_choice["allowed_tools"]["tools"]] == ["read"]


def test_a_custom_input_is_read_however_it_is_split():
    rng = random.Random(0)
    for _ in range(300):
        wanted = "".join(rng.choices('a"\\/u\n\x01é🙂', k=rng.randrange(12)))
        written = json.dumps({"input": wanted}, ensure_ascii=rng.random() < 0.5, indent=rng.choice([None, 1]))
        reader, size = InputReader(), rng.randint(1, 7)
        parts = [reader.push(written[start : start + size]) for start in range(0, len(written), size)]
        assert "".join(parts) == reader.text == wanted


EDITS = r"""
?start: "*** Begin" LF edit+ "*** End"i LF?  // A comment
edit: "Add: " name LF ("+" /(.*)/ LF)+ -> add
    | "Drop: " name ["." "0".."9"~1..2] LF
name: /[a-z\/]+/
%import common.LF
"""


def test_a_regular_grammar_becomes_a_pattern():
    pattern = re.compile(as_regex(EDITS))
    assert pattern.fullmatch("*** Begin\nAdd: a/b\n+x\n+\nDrop: c.12\nDrop: d\n*** END")
    for wrong in ("", "Add: a\n", "Drop: c.123\n", "Drop: cx1\n", "Drop: A\n"):
        assert not pattern.fullmatch(f"*** Begin\n{wrong}*** End")


DOUBLING = "start: r0\n" + "".join(f"r{depth}: r{depth + 1} r{depth + 1}\n" for depth in range(40)) + 'r40: "a"'


@pytest.mark.parametrize(
    "grammar", ['start: "a" start?', 'start: "a"\n%ignore " "', "start: missing", "start: %json {}", "", DOUBLING]
)
def test_other_grammars_do_not(grammar):
    assert as_regex(grammar) is None


def test_a_response_whose_predecessor_went_meanwhile_keeps_the_whole_history():
    puts = []

    class Forgetful:
        def new_id(self, after):
            return "resp_2"

        async def read(self, response_id, part):
            return b'{"role":"user","content":"a"}\n'

        async def put(self, response, after, question):
            puts.append((after, question))
            return after is None

    conversation = Conversation(Forgetful(), "resp_1", 0, 1000)
    asyncio.run(conversation.load([{"role": "user", "content": "b"}]))
    asyncio.run(conversation.save({}))
    assert puts[-1] == (None, b'{"role":"user","content":"a"}\n{"role":"user","content":"b"}\n')
