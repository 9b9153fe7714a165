"""The official SDKs and an agent framework complete a tool loop with a real model.

Each loop asks for two calls and then for a structured answer. The model is too small to choose, so the choice is
forced, and the schemas are bounded.
"""

import json
from pathlib import Path
from typing import Literal

import anthropic
import openai
import pytest
from pydantic import BaseModel

from tests.formats.tools import environment, run
from tests.support.models import SMOL
from tests.support.server import Server

pytestmark = pytest.mark.clients

QUESTIONS = ["What is the weather in Oslo?", "And in Paris?"]
LAST = {"role": "user", "content": "Do I need an umbrella?"}
PAGE = 16
GREEDY = {"model": SMOL, "extra_body": {"temperature": 0}}
either_way = pytest.mark.parametrize("streamed", [False, True], ids=["parse", "stream"])


class Weather(BaseModel):
    """Tells the weather in a city."""

    city: Literal["Oslo", "Paris"]


class Advice(BaseModel):
    umbrella: bool
    sky: Literal["rain", "sun"]


@pytest.fixture(scope="module")
def server():
    with Server("run", SMOL, "--dtype", "float32") as started:
        yield started
        assert "Traceback" not in started.log


def asker(resource, streamed, final):
    def ask(**fields):
        if not streamed:
            return resource.parse(**GREEDY, **fields)
        with resource.stream(**GREEDY, **fields) as stream:
            return getattr(stream, final)()

    return ask


@either_way
def test_chat_completions(server, streamed):
    ask, turns = asker(server.client.chat.completions, streamed, "get_final_completion"), []
    shared = {"tools": [openai.pydantic_function_tool(Weather)], "max_tokens": 200}
    for question in QUESTIONS:
        turns.append({"role": "user", "content": question})
        (choice,) = ask(messages=turns, tool_choice="required", parallel_tool_calls=False, **shared).choices
        (call,) = choice.message.tool_calls
        assert choice.finish_reason == "tool_calls" and isinstance(call.function.parsed_arguments, Weather)
        turns += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Rain"}]
    reply = ask(messages=[*turns, LAST], tool_choice="none", response_format=Advice, **shared)
    assert isinstance(reply.choices[0].message.parsed, Advice)


@either_way
def test_responses(server, streamed):
    ask, results, previous = asker(server.client.responses, streamed, "get_final_response"), [], None
    shared = {"tools": [openai.pydantic_function_tool(Weather)], "max_output_tokens": 200}
    for question in QUESTIONS:
        items = [*results, {"role": "user", "content": question}]
        forced = {"tool_choice": "required", "parallel_tool_calls": False}
        reply = ask(input=items, previous_response_id=previous and previous.id, **forced, **shared)
        (call,) = reply.output
        assert isinstance(call.parsed_arguments, Weather)
        assert not previous or reply.usage.input_tokens_details.cached_tokens > previous.usage.input_tokens - PAGE
        results, previous = [{"type": "function_call_output", "call_id": call.call_id, "output": "Rain"}], reply
    reply = ask(input=[*results, LAST], previous_response_id=reply.id, tool_choice="none", text_format=Advice, **shared)
    assert isinstance(reply.output_parsed, Advice)


@either_way
def test_messages(server, streamed):
    with anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0, timeout=120) as client:
        ask, turns, prompt = asker(client.messages, streamed, "get_final_message"), [], 0
        shared = {
            "tools": [{"name": "weather", "input_schema": anthropic.transform_schema(Weather)}],
            "max_tokens": 200,
        }
        for question, choice in zip(QUESTIONS, [{"type": "any"}, {"type": "tool", "name": "weather"}], strict=True):
            turns.append({"role": "user", "content": question})
            reply = ask(messages=turns, tool_choice=choice | {"disable_parallel_tool_use": True}, **shared)
            (call,) = reply.content
            assert reply.stop_reason == "tool_use" and Weather.model_validate(call.input)
            assert reply.usage.cache_read_input_tokens > prompt - PAGE
            prompt = reply.usage.input_tokens + reply.usage.cache_read_input_tokens
            result = {"type": "tool_result", "tool_use_id": call.id, "content": "Rain"}
            turns += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": [result]}]
        reply = ask(messages=[*turns, LAST], tool_choice={"type": "none"}, output_format=Advice, **shared)
        assert isinstance(reply.parsed_output, Advice) and reply.stop_reason == "end_turn"


def test_the_openai_agents_sdk(server, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    program = Path(__file__).parents[1] / "support" / "weather_agent.py"
    run(environment("agents"), "-P", program, server.url, SMOL, tmp_path / "runs.json")
    runs = json.loads((tmp_path / "runs.json").read_text())
    assert [each["items"] for each in runs] == [["tool_call_item", "tool_call_output_item", "message_output_item"]] * 3
    assert all(each["asked"] in (["Oslo"], ["Paris"]) and each["sky"] in ("rain", "sun") for each in runs)
