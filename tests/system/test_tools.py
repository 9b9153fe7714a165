"""Tool calls and reasoning, through the real processes and the official client."""

import json
import subprocess

import jsonschema
import pydantic
import pytest
from openai import pydantic_function_tool

from cypris import LLM, SamplingParams
from cypris.terminal.escapes import printable
from tests.support.chats import ASK, PLACE, TOOLS, WEATHER
from tests.support.models import SMOL
from tests.support.scripted import TEMPLATE, saying, written_call
from tests.support.server import CYPRIS, Server, Service

TURN = (
    f"<think>Two cities.</think>I will look.\n{written_call('weather', city='Zürich')}\n{written_call('weather_clock')}"
)
CALLED = [("weather", '{"city": "Zürich"}'), ("weather_clock", "{}")]
NAMED = {"type": "function", "function": {"name": "weather"}}


@pytest.fixture(scope="module")
def server(tiny):
    with Server("run", tiny, "--chat-template", TEMPLATE, "--enable-auto-tool-choice", "--max-model-len", 2048) as one:
        yield one
        assert "Traceback" not in one.log


def streamed(server, messages, extra_body=None, **fields):
    with server.client.chat.completions.stream(
        model=server.model, messages=messages, extra_body=extra_body, **fields
    ) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        return chunks, stream.current_completion_snapshot


def test_a_turn_is_the_same_streamed_and_whole(server):
    fields = saying(server, TURN) | {"tools": TOOLS, "stop": ["cities", "rich"], "n": 2}
    chunks, gathered = streamed(server, ASK, fields, stream_options={"include_usage": True})
    for reply in (server.chat(ASK, **fields), gathered):
        assert reply.usage.completion_tokens_details.reasoning_tokens == 2 * len("<think>Two cities.</think>")
        for choice in reply.choices:
            message = choice.message
            assert (message.reasoning, message.reasoning_content) == ("Two cities.",) * 2
            assert (message.content, choice.finish_reason) == ("I will look.", "tool_calls")
            assert [(call.function.name, call.function.arguments) for call in message.tool_calls] == CALLED
    deltas = [chunk.choices[0].delta for chunk in chunks if chunk.choices and chunk.choices[0].index == 0]
    first, *rest = [call for delta in deltas for call in delta.tool_calls or [] if call.index == 0]
    assert (first.id[:5], first.type, first.function.name) == ("call_", "function", "weather")
    assert len(rest) > 10 and not any(call.id or call.function.name for call in rest)


def test_the_next_turn_hits_the_prefix_cache(server):
    fields = saying(server, "<think>Hm.</think>" + written_call("weather", metric=True, city="Zürich"))
    first = server.chat(ASK, tools=TOOLS, **fields)
    message = first.choices[0].message
    assert message.content is None
    history = [*ASK, message, {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Fine."}]
    usage = server.chat(history, tools=TOOLS, max_tokens=1).usage
    assert usage.prompt_tokens_details.cached_tokens > first.usage.total_tokens - 18
    history[1] = message.model_dump()
    assert server.send("/tokenize", {"messages": history, "tools": TOOLS})[2]["count"] == usage.prompt_tokens


def test_a_call_cut_short_reports_the_length(server):
    (choice,) = server.chat(ASK, tools=TOOLS, max_tokens=TURN.index("rich"), **saying(server, TURN)).choices
    assert choice.finish_reason == "length" and choice.message.tool_calls[0].function.arguments.startswith('{"city"')


def test_none_leaves_calls_as_text_and_reasoning_can_be_left_out(server):
    fields = saying(server, TURN) | {"tools": TOOLS, "tool_choice": "none", "include_reasoning": False}
    message = server.send("/v1/chat/completions", {"messages": ASK} | fields)[2]["choices"][0]["message"]
    assert message == {"role": "assistant", "content": TURN.partition("</think>")[2]}


def test_legacy_functions_are_answered_in_kind(server):
    fields = saying(server, TURN) | {"functions": [WEATHER["function"]]}
    for (choice,) in (server.chat(ASK, **fields).choices, streamed(server, ASK, fields)[1].choices):
        call = choice.message.function_call
        assert (choice.finish_reason, choice.message.tool_calls) == ("function_call", None)
        assert (call.name, call.arguments) == CALLED[0]


def test_custom_tools_are_mapped_and_hosted_ones_reported(server):
    tools = [{"type": "web_search"}, {"type": "custom", "custom": {"name": "run"}}]
    body = saying(server, written_call("run", input='say("hi")\n')) | {"messages": ASK, "tools": tools}
    _, headers, reply = server.send("/v1/chat/completions", body)
    assert headers["x-cypris-ignored-fields"] == "tools.0"
    assert reply["choices"][0]["message"]["tool_calls"][0]["custom"] == {"name": "run", "input": 'say("hi")\n'}
    events = server.send("/v1/chat/completions", body | {"stream": True})[2].replace(": ping", "").split("data: ")[1:-1]
    calls = [call for event in events for call in json.loads(event)["choices"][0]["delta"].get("tool_calls", [])]
    assert "".join(call["custom"]["input"] for call in calls) == 'say("hi")\n' and calls[0]["type"] == "custom"


def test_the_best_of_several_and_beams_are_parsed_too(server):
    (choice,) = server.chat(ASK, tools=TOOLS, best_of=2, **saying(server, TURN)).choices
    assert (choice.finish_reason, choice.message.reasoning) == ("tool_calls", "Two cities.")
    beams = {"use_beam_search": True, "n": 2, "max_tokens": 6}
    plain = server.complete(server.send("/tokenize", {"messages": ASK})[2]["tokens"], **beams).choices
    assert [choice.message.content for choice in server.chat(ASK, **beams).choices] == [one.text for one in plain]


def test_a_random_model_is_held_to_a_required_call(server):
    for choice in (NAMED, "required"):
        fields = {"tool_choice": choice, "parallel_tool_calls": False, "enable_thinking": False}
        for one in server.chat(ASK, tools=TOOLS, n=4, seed=0, **fields).choices:
            (call,) = one.message.tool_calls
            assert one.finish_reason == "tool_calls" and (choice == "required" or call.function.name == "weather")
            jsonschema.validate(json.loads(call.function.arguments), PLACE if call.function.name == "weather" else {})


def test_tools_are_refused_where_there_is_no_chat(server):
    status, _, reply = server.send("/v1/completions", {"prompt": "Hi", "tools": TOOLS})
    assert status == 400 and "only chats" in reply["error"]["message"]


@pytest.mark.slow
def test_the_terminal_keeps_thinking_apart(tiny):
    with Server("run", tiny, "--chat-template", "{{ messages[-1].content }}<think>", "--max-model-len", 24) as opened:
        command = [*CYPRIS, "chat", "--url", opened.url, "--temperature", "0"]
        done = subprocess.run(command, input="Hi\n", capture_output=True, encoding="utf-8", timeout=120)
        thought = opened.chat("Hi", temperature=0).choices[0].message.reasoning
    assert thought and done.stderr.startswith(printable(thought)) and not done.stdout.strip()


@pytest.mark.slow
def test_llm_takes_tools(tiny):
    with LLM(tiny, device="cpu", max_model_len=2048) as llm:
        (result,) = llm.chat(ASK, SamplingParams(seed=0, max_tokens=500), False, tools=TOOLS, tool_choice=NAMED)
    (output,) = result.outputs
    assert "The forecast." in result.prompt and output.text.startswith("<tool_call>")
    assert (output.finish_reason, output.content, output.tool_calls[0].name) == ("tool_calls", "", "weather")
    jsonschema.validate(json.loads(output.tool_calls[0].arguments), PLACE)


@pytest.mark.slow
def test_a_batch_takes_tools(tiny, tmp_path):
    body = {"messages": ASK, "tools": TOOLS, "tool_choice": NAMED, "seed": 0}
    line = {"custom_id": "one", "method": "POST", "url": "/v1/chat/completions", "body": body}
    (tmp_path / "in").write_text(json.dumps(line))
    with Service("run-batch", tiny, "--max-model-len", 2048, "-i", tmp_path / "in", "-o", tmp_path / "out") as batch:
        assert batch.process.wait(120) == 0
    (choice,) = json.loads((tmp_path / "out").read_text())["response"]["body"]["choices"]
    assert (choice["finish_reason"], choice["message"]["tool_calls"][0]["function"]["name"]) == (
        "tool_calls",
        "weather",
    )


class Weather(pydantic.BaseModel):
    """The forecast for a city."""

    city: str = pydantic.Field(max_length=20)


class Report(pydantic.BaseModel):
    degrees: int = pydantic.Field(ge=-50, le=50)


@pytest.mark.slow
def test_a_real_model_that_knows_no_tools_completes_a_loop():
    history, tools = [{"role": "user", "content": "How warm is it in Paris?"}], [pydantic_function_tool(Weather)]
    with Server("run", SMOL, "--max-model-len", 1024) as server:
        _, reply = streamed(server, history, tools=tools, tool_choice="required", temperature=0, max_tokens=200)
        (choice,) = reply.choices
        assert choice.finish_reason == "tool_calls"
        calls = choice.message.tool_calls
        assert all(isinstance(call.function.parsed_arguments, Weather) for call in calls)
        history += [choice.message, *({"role": "tool", "tool_call_id": call.id, "content": "21 C"} for call in calls)]
        parse = server.client.chat.completions.parse
        fields = {"model": server.model, "messages": history, "response_format": Report, "temperature": 0}
        second = parse(tools=tools, parallel_tool_calls=False, **fields)
        assert second.choices[0].message.parsed or second.choices[0].message.tool_calls
        assert second.usage.prompt_tokens_details.cached_tokens > 100
        assert isinstance(parse(tools=tools, tool_choice="none", **fields).choices[0].message.parsed, Report)
