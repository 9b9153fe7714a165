"""Anthropic's Messages and OpenAI's Responses, on two frontends. The SDKs' own types judge what is sent."""

import json
import re

import anthropic
import openai
import pytest
from pydantic import TypeAdapter

from tests.support.scripted import END, TEMPLATE, named_events, saying, written_call
from tests.support.server import two_frontends

CONTEXT = 2048
PAGE = 16
OURS, THEIRS = {"x-api-key": "ours"}, {"x-api-key": "theirs"}
IGNORED = "x-cypris-ignored-fields"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
THEIR_WEATHER = {"name": "weather", "description": "Today's", "input_schema": CITY}
WEATHER = {"type": "function", "name": "weather", "description": "Today's", "parameters": CITY}
HELLO = [{"role": "user", "content": "Hello"}]
CALLS = written_call("weather", city="Zürich") + "\n" + written_call("weather", city="Oslo")
WHOLE_TURN = f"<think>Two cities.</think>I will look.{CALLS}"
THINKING = {"type": "adaptive"}
MESSAGE_EVENT = TypeAdapter(anthropic.types.RawMessageStreamEvent)
RESPONSE_EVENT = TypeAdapter(openai.types.responses.ResponseStreamEvent)


@pytest.fixture(scope="module")
def frontends(tiny, tmp_path_factory):
    options = ("--max-model-len", CONTEXT, "--chat-template", TEMPLATE)
    with two_frontends(tiny, tmp_path_factory.mktemp("d"), *options) as both:
        yield both


@pytest.fixture
def server(frontends):
    return frontends[0]


@pytest.fixture(scope="module")
def messages(frontends):
    with anthropic.Anthropic(base_url=frontends[0].url, api_key="ours", max_retries=0, timeout=120) as client:
        yield client.messages


@pytest.fixture
def responses(server):
    return server.client.with_options(api_key="ours").responses


def post(server, path, **body):
    status, _, reply = server.send(path, body, OURS)
    assert status == 200, reply
    return reply


def script(server, text):
    return saying(server, text, OURS)


def without_ids(value):
    return json.loads(re.sub(r"(?<=_)[0-9a-f]{24,}|(?<=\"created_at\": )\d+", "0", json.dumps(value)))


def message(server, text, **body):
    """The reply as it comes whole, having checked that its stream is well formed."""
    body = {"messages": HELLO, "max_tokens": 500, **script(server, text), **body}
    events = named_events(post(server, "/v1/messages", **body, stream=True))
    order = " ".join(MESSAGE_EVENT.validate_python(event).type.rpartition("_")[2] for event in events)
    assert re.fullmatch(r"start (start (delta )*stop )+delta stop", order)
    whole = anthropic.types.Message.model_validate(post(server, "/v1/messages", **body))
    assert events[-2]["delta"] == {"stop_reason": whole.stop_reason, "stop_sequence": whole.stop_sequence}
    return whole


def response(server, text, **body):
    """Likewise, and its stream adds up to the same output."""
    body = {"input": "Hello", **script(server, text), **body}
    events = named_events(post(server, "/v1/responses", **body, stream=True))
    assert [RESPONSE_EVENT.validate_python(event).sequence_number for event in events] == list(range(len(events)))
    order = " ".join(event["type"].removeprefix("response.") for event in events)
    text_events = r"(\w+\.delta )*\w+\.done"
    item = rf"output_item.added (content_part.added {text_events} content_part.done|{text_events}) output_item.done"
    assert re.fullmatch(rf"created in_progress ({item} )+(completed|incomplete)", order)
    output = events[-1]["response"]["output"]
    assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == output
    for item in output:
        streamed = "".join(event.get("delta", "") for event in events if event.get("item_id") == item["id"])
        assert streamed == (
            item["content"][0]["text"] if "content" in item else item.get("arguments", item.get("input"))
        )
    whole = post(server, "/v1/responses", **body)
    assert without_ids(whole["output"]) == without_ids(output)
    return openai.types.responses.Response.model_validate(whole)


def chat_tokens(server, turns, **fields):
    return post(server, "/v1/tokenize", messages=turns, **fields)["count"]


def test_a_message_has_thinking_text_and_calls(server, messages):
    whole = message(server, WHOLE_TURN, tools=[THEIR_WEATHER], thinking=THINKING)
    thinking, text, *calls = whole.content
    assert (thinking.thinking, text.text, whole.stop_reason) == ("Two cities.", "I will look.", "tool_use")
    assert [(call.name, call.input) for call in calls] == [("weather", {"city": city}) for city in ("Zürich", "Oslo")]
    assert 0 < whole.usage.output_tokens_details.thinking_tokens < whole.usage.output_tokens
    asked = {"model": "tiny", "messages": HELLO, "max_tokens": 500, "tools": [THEIR_WEATHER], "thinking": THINKING}
    with messages.stream(**asked, extra_body=script(server, WHOLE_TURN)) as stream:
        streamed = stream.get_final_message()
    assert without_ids(streamed.to_dict()["content"]) == without_ids(whole.to_dict()["content"])


def test_omitted_thinking_comes_back_through_its_signature(server):
    counts = []
    for display in ("summarized", "omitted"):
        reply = message(server, "<think>Two cities.</think>Yes.", thinking=THINKING | {"display": display}).to_dict()
        assert reply["content"][0]["thinking"] == ("" if display == "omitted" else "Two cities.")
        turns = [*HELLO, {"role": "assistant", "content": reply["content"]}, *HELLO]
        counts.append(post(server, "/v1/messages/count_tokens", messages=turns, thinking=THINKING)["input_tokens"])
    thought = {"role": "assistant", "content": "Yes.", "reasoning_content": "Two cities."}
    assert counts == [chat_tokens(server, [*HELLO, thought, *HELLO])] * 2


def test_a_message_says_why_it_stopped(server):
    def ending(text, **body):
        reply = message(server, text, **body)
        return reply.content[-1].to_dict().get("text"), reply.stop_reason, reply.stop_sequence

    assert ending("one two") == ("one two", "end_turn", None)
    assert ending("") == ("", "end_turn", None)
    assert ending("one two", stop_sequences=["x", " t"]) == ("one", "stop_sequence", " t")
    assert ending("<think>a b</think>c d", stop_sequences=[" "], thinking=THINKING) == ("c", "stop_sequence", " ")
    assert ending("éé", max_tokens=2) == ("é", "max_tokens", None)
    cut = message(server, CALLS, tools=[THEIR_WEATHER], max_tokens=len(script(server, CALLS)["token_ban_ranges"]) // 3)
    assert (cut.stop_reason, cut.content[-1].input) == ("max_tokens", {})


def test_a_prefill_is_continued(server):
    turns = [*HELLO, {"role": "assistant", "content": "Well"}]
    reply = message(server, ", hello", messages=turns)
    prompt = reply.usage.input_tokens + reply.usage.cache_read_input_tokens
    assert (reply.content[0].text, prompt) == (", hello", chat_tokens(server, turns, continue_final_message=True))


def test_claude_codes_next_turn_hits_the_cache(server):
    def ask(turns, nonce):
        system = [
            {"type": "text", "text": f"x-anthropic-billing-header: cc_version=2.1; cch={nonce};"},
            {"type": "text", "text": "You are an agent. " * 9, "cache_control": {"type": "ephemeral"}},
        ]
        body = {"model": "claude-opus-5", "system": system, "messages": turns, "thinking": THINKING}
        body |= {"tools": [THEIR_WEATHER, {"type": "web_search_20250305", "name": "web_search"}], "max_tokens": 128000}
        body |= {"metadata": {"user_id": nonce}, "context_management": {"edits": []}, "cache_salt": "claude"}
        counted = post(server, "/v1/messages/count_tokens?beta=true", **body)["input_tokens"]
        status, headers, reply = server.send("/v1/messages?beta=true", body | script(server, WHOLE_TURN), OURS)
        assert (status, reply["model"]) == (200, "tiny")
        assert headers[IGNORED] == "context_management, tools.web_search_20250305"
        assert reply["usage"]["input_tokens"] + reply["usage"]["cache_read_input_tokens"] == counted
        return reply

    turns = [*HELLO, {"role": "system", "content": [{"type": "text", "text": "It is Friday."}]}]
    first = ask(turns, "1a")
    results = [{"type": "tool_result", "tool_use_id": call["id"], "content": "Rain"} for call in first["content"][2:]]
    turns += [{"role": "assistant", "content": first["content"]}, {"role": "user", "content": results}]
    second = ask([*turns, {"role": "system", "content": "900 tokens left"}], "2b")
    assert first["usage"]["cache_read_input_tokens"] == 0
    assert second["usage"]["cache_read_input_tokens"] > first["usage"]["input_tokens"] + PAGE


def test_output_is_capped_by_the_room_and_a_long_prompt_is_refused(server):
    long = [{"role": "user", "content": "é" * (CONTEXT // 2 - 30)}]
    reply = post(server, "/v1/messages", messages=long, max_tokens=10**6, ignore_eos=True, seed=0)
    used = sum(reply["usage"][f"{name}_tokens"] for name in ("input", "cache_read_input", "output"))
    assert (used, reply["stop_reason"]) == (CONTEXT, "max_tokens")
    status, _, reply = server.send("/v1/messages", {"messages": long * 2, "stream": True}, OURS)
    assert (status, reply["type"], reply["error"]["type"]) == (400, "error", "invalid_request_error")
    assert re.fullmatch(rf"prompt is too long: \d+ tokens > {CONTEXT - 1} maximum", reply["error"]["message"])
    status, _, reply = server.send("/v1/responses", {"input": long * 2, "stream": True}, OURS)
    assert (status, reply["error"]["code"], reply["error"]["param"]) == (400, "context_length_exceeded", "input")


def user_says(*blocks):
    return [{"role": "user", "content": list(blocks)}]


def nested(depth):
    return {"a": nested(depth - 1)} if depth else {}


UNSUPPORTED = {"type": "object", "properties": {"a": {"not": {"type": "string"}}}}


@pytest.mark.parametrize(
    ("body", "start"),
    [
        ({"messages": []}, "messages: "),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0].role: "),
        (
            {"messages": user_says({"type": "image", "source": {}})},
            "messages[0].content[0]: this model reads only text",
        ),
        ({"messages": user_says({"type": "document", "source": {"type": "base64"}})}, "messages[0].content[0]: this"),
        ({"messages": user_says({"type": "tool_result"})}, "messages[0].content[0]: expected"),
        (
            {"messages": user_says({"type": "tool_result", "tool_use_id": "a", "content": 1})},
            "messages[0].content[0].c",
        ),
        ({"tools": [{"name": "a"}]}, "tools[0]: "),
        ({"tools": [{"type": "bash"}, {"name": "a", "input_schema": UNSUPPORTED, "strict": True}]}, "tools[1].input_s"),
        ({"tools": [THEIR_WEATHER], "tool_choice": {"type": "tool", "name": "b"}}, "tool_choice.name: "),
        ({"tool_choice": {"type": "any"}}, "tool_choice: "),
        ({"output_config": {"format": {"type": "json_schema", "schema": UNSUPPORTED}}}, "output_config.format"),
        ({"stop_sequences": [""]}, "stop_sequences: "),
        ({"thread": {"type": "create"}}, "thread: "),
        ({"temperature": -1}, "temperature: "),
        ({"metadata": nested(200)}, "the body is nested"),
    ],
)
def test_a_bad_message_is_refused_in_its_own_words(server, body, start):
    status, _, reply = server.send("/v1/messages", {"messages": HELLO, "max_tokens": 1} | body, OURS)
    assert (status, reply["type"], reply["error"]["type"]) == (400, "error", "invalid_request_error")
    assert reply["error"]["message"].startswith(start)


def test_every_error_has_anthropics_shape(server):
    def kind(path, body, headers=OURS):
        status, _, reply = server.send(path, body, headers)
        return status, anthropic.types.ErrorResponse.model_validate(reply).error.type

    assert kind("/v1/messages", {"messages": HELLO}, {}) == (401, "authentication_error")
    assert kind("/v1/messages", {"messages": HELLO, "model": "other"}) == (404, "not_found_error")
    assert kind("/v1/messages/batches", {}) == (404, "not_found_error")
    assert kind("/v1/messages", b"{") == (400, "invalid_request_error")
    status, _, reply = server.send("/v1/messages", b" " * (2**24 + 1), OURS)
    assert (status, reply["error"]["type"]) == (413, "request_too_large")


def test_an_error_ends_a_stream(server, messages, responses):
    cornered = {"allowed_token_ids": [70], "token_ban_ranges": [[[70], 3, 1]]}
    with pytest.raises(anthropic.APIStatusError, match="leave no token"):
        list(messages.create(model="tiny", messages=HELLO, max_tokens=9, stream=True, extra_body=cornered))
    events = named_events(post(server, "/v1/responses", input="Hello", stream=True, **cornered))
    error, failed = map(RESPONSE_EVENT.validate_python, events[-2:])
    assert "leave no token" in error.message
    assert (failed.response.status, failed.sequence_number) == ("failed", len(events) - 1)
    with pytest.raises(openai.NotFoundError):
        responses.retrieve(failed.response.id)


def test_a_response_has_reasoning_a_message_and_calls(server):
    reply = response(server, WHOLE_TURN, tools=[WEATHER], model="gpt-5.2-codex")
    reasoning, _, *calls = reply.output
    assert (reasoning.content[0].text, reply.output_text) == ("Two cities.", "I will look.")
    assert [json.loads(call.arguments) for call in calls] == [{"city": "Zürich"}, {"city": "Oslo"}]
    assert {reply.status, *(item.status for item in reply.output)} == {"completed"}
    assert 0 < reply.usage.output_tokens_details.reasoning_tokens < reply.usage.output_tokens
    assert reply.model == "tiny"


def test_a_response_that_is_cut_short_is_incomplete(server):
    most = len(script(server, CALLS)["token_ban_ranges"]) // 3
    for text, tools in (("é" * most, []), (CALLS, [WEATHER])):
        reply = response(server, text, tools=tools, max_output_tokens=most)
        assert (reply.status, reply.incomplete_details.reason) == ("incomplete", "max_output_tokens")
        assert reply.output[-1].status == "incomplete"


def test_codexs_tools_are_mapped_and_its_next_turn_hits_the_cache(server):
    patch = {"type": "custom", "name": "patch", "description": "Edits"}
    groups = [{"type": "namespace", "name": "sky", "description": "Above", "tools": [WEATHER]}, patch]
    items = [
        {"type": "additional_tools", "role": "developer", "tools": groups},
        {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "You are an agent."}]},
        *HELLO,
    ]
    text = 'a "b"\n\\ é🙂'
    turn = "<think>Both.</think>" + written_call("sky__weather", city="Oslo") + "\n" + written_call("patch", input=text)
    body = {"store": False, "include": ["reasoning.encrypted_content"], "tools": [{"type": "web_search"}]}
    first = response(server, turn, input=items, **body)
    reasoning, weather, custom = first.output
    assert (weather.type, weather.namespace, weather.name) == ("function_call", "sky", "weather")
    assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "patch", text)
    items += [
        {"type": "reasoning", "summary": [], "encrypted_content": reasoning.encrypted_content},
        weather.to_dict(),
        custom.to_dict(),
        {"type": "function_call_output", "call_id": weather.call_id, "output": "Rain"},
        {
            "type": "custom_tool_call_output",
            "call_id": custom.call_id,
            "output": [{"type": "input_text", "text": "Ok"}],
        },
    ]
    _, headers, second = server.send("/v1/responses", body | {"input": items} | script(server, "Done."), OURS)
    assert headers[IGNORED] == "tools.web_search"
    assert second["usage"]["input_tokens_details"]["cached_tokens"] > first.usage.input_tokens + PAGE
    assert server.send(f"/v1/responses/{first.id}", None, OURS)[0] == 404


@pytest.mark.parametrize(
    ("syntax", "definition"),
    [("regex", r'"[a-c]{3}"\n\d'), ("lark", 'start: QUOTE letter~3 QUOTE "\\n" DIGIT\nletter: "a".."c"\nQUOTE: "\\""')],
)
def test_a_custom_tools_format_is_enforced(responses, syntax, definition):
    definition += "\n%import common.DIGIT" * (syntax == "lark")
    tool = {"type": "custom", "name": "code", "format": {"type": "grammar", "syntax": syntax, "definition": definition}}
    asked = {"input": "Hello", "tools": [tool], "tool_choice": {"type": "custom", "name": "code"}}
    reply = responses.create(**asked, reasoning={"effort": "none"}, parallel_tool_calls=False, extra_body={"seed": 0})
    assert re.fullmatch(r'"[a-c]{3}"\n\d', reply.output[0].input)


def test_a_response_is_continued_on_another_frontend(frontends, responses):
    one, two = frontends
    body = {"tools": [WEATHER], "cache_salt": "continued"}
    with responses.stream(
        model="tiny", input="Hello", instructions="Be brief.", extra_body=body | script(one, WHOLE_TURN)
    ) as stream:
        first = stream.get_final_response()
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "Rain"} for call in first.output[2:]]
    body |= script(one, "Wet.") | {"instructions": "Be brief."}
    second = post(two, "/v1/responses", input=results, previous_response_id=first.id, **body)
    assert second["usage"]["input_tokens_details"]["cached_tokens"] > first.usage.input_tokens + PAGE
    assert one.send(f"/v1/responses/{second['id']}", None, OURS)[2] == second

    output = [*(item.to_dict() for item in first.output), *results, *second["output"]]
    references = [{"type": "item_reference", "id": item["id"]} if "id" in item else item for item in output]
    spelled_out = responses.input_tokens.count(input=[*HELLO, *output, *HELLO]).input_tokens
    assert responses.input_tokens.count(input=[*HELLO, *references, *HELLO]).input_tokens == spelled_out
    responses.delete(first.id)
    assert responses.input_tokens.count(input=HELLO, previous_response_id=second["id"]).input_tokens == spelled_out
    with pytest.raises(openai.BadRequestError) as refusal:
        responses.create(input="Hello", previous_response_id=first.id)
    assert refusal.value.code == "previous_response_not_found"


def test_each_key_has_its_own_responses(server):
    ours = post(server, "/v1/responses", input="Hello", max_output_tokens=1)
    path = f"/v1/responses/{ours['id']}"
    assert [server.send(path, None, THEIRS, method)[0] for method in ("GET", "DELETE")] == [404, 404]
    assert server.send("/v1/responses", {"input": "a", "previous_response_id": ours["id"]}, THEIRS)[0] == 400
    assert server.send("/v1/responses", {"input": [{"id": ours["output"][0]["id"]}]}, THEIRS)[0] == 404
    assert [server.send(path, None, OURS, "DELETE")[0] for _ in range(2)] == [200, 404]


def test_truncation_drops_the_fewest_early_turns(server):
    turns = [{"role": role, "content": "é" * 300} for role in ["user", "assistant"] * 3 + ["user"]]
    body = {"instructions": "Be brief.", "max_output_tokens": 5, "allowed_token_ids": [END]}
    reply = post(server, "/v1/responses", input=turns, truncation="auto", **body)
    assert reply["usage"]["input_tokens"] == chat_tokens(
        server, [{"role": "system", "content": "Be brief."}, *turns[-3:]]
    )


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"background": True}, "background"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"input": []}, "input"),
        ({"input": user_says({"type": "input_image", "image_url": "data:,"})}, "input[0].content[0]"),
        ({"input": [{"type": "function_call", "name": "a"}]}, "input[0]"),
        ({"input": [{"type": ["message"]}]}, "input[0]"),
        ({"tools": [{"type": "function", "function": {"name": "a"}}]}, "tools[0]"),
        ({"tools": [WEATHER, {"type": "custom", "name": "weather"}]}, "tools[1].name"),
        ({"tools": [{"type": "custom", "name": "a", "format": {"type": "grammar"}}]}, "tools[0].format"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"text": {"format": {"type": "json_schema", "name": "a", "schema": UNSUPPORTED}}}, "text.format"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
    ],
)
def test_a_bad_response_is_refused_in_its_own_words(server, body, param):
    status, _, reply = server.send("/v1/responses", {"input": "Hello", "max_output_tokens": 1} | body, OURS)
    assert (status, reply["error"]["param"]) == (400, param)
