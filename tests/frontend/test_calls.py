"""Each format of calls and thinking: detected, parsed however it is cut, and enforced."""

import functools
import json
import random
from typing import NamedTuple, get_args

import jsonschema
import pytest

from cypris.calls import formats
from cypris.calls.parser import Parser
from cypris.calls.pieces import CallEnd, Reply, gather
from cypris.errors import BadRequestError
from cypris_proto.config import ReasoningParser, ToolCallParser
from cypris_proto.engine_messages import Output
from tests.support.chats import ASK, CALLS, CLOCK, DEEPSEEK, END, PLACE, TOOLS, WEATHER, Chat, calls_of
from tests.support.scripted import written_call

TURNS = "{% for m in messages %}({{ m.role }}){{ m.content }}{% endfor %}(assistant)"
FIRST, SECOND = (json.dumps(arguments, ensure_ascii=False) for _, arguments in CALLS[:2])
THINK, CHANNEL = ("<think>\n", "\n</think>\n\n"), ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant")


class Family(NamedTuple):
    hint: str  # Such as its templates have.
    calls: str  # The first two of CALLS, as its models write them.
    thinking: tuple[str, str] = THINK
    answer: str = ""
    count: int = 2


def xml(**values):
    members = "".join(f"<parameter={name}>\n{value}\n</parameter>\n" for name, value in values.items())
    return f"<tool_call>\n<function=weather>\n{members}</function>\n</tool_call>"


def both(pattern, between="", **markers):
    return between.join(pattern.format(arguments, **markers) for arguments in (FIRST, SECOND))


def deepseek(pattern, between):
    return DEEPSEEK["calls_begin"] + both(pattern, between, **DEEPSEEK) + DEEPSEEK["calls_end"]


OBJECT = '{{"name": "weather", "arguments": {}}}'
FAMILIES = {
    "hermes": Family('<think> <tool_call>{"name": }', both(f"<tool_call>\n{OBJECT}\n</tool_call>", "\n")),
    "qwen_xml": Family("<think> <tool_call> <function=", f"{xml(**CALLS[0][1])}\n{xml(city=12)}"),
    "llama": Family(
        '<think> <|start_header_id|> "parameters": ', both(OBJECT.replace("arguments", "parameters"), "; ")
    ),
    "mistral": Family("[THINK] [ARGS]", both("[TOOL_CALLS]weather[ARGS]{}"), ("[THINK]", "[/THINK]")),
    "mistral_list": Family("<think> [TOOL_CALLS]", f"[TOOL_CALLS][{both(OBJECT, ', ')}]"),
    "deepseek": Family(
        f"<think> {DEEPSEEK['sep']} ```json",
        deepseek("{call_begin}function{sep}weather\n```json\n{}\n```{call_end}", "\n"),
    ),
    "deepseek_31": Family(f"<think> {DEEPSEEK['sep']}", deepseek("{call_begin}weather{sep}{}{call_end}", "")),
    "harmony": Family(
        "<|channel|>analysis <|channel|>commentary",
        f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{FIRST}",
        CHANNEL,
        "<|channel|>final<|message|>",
        1,
    ),
}
ANSWER = {"type": "object", "properties": {"name": {"type": "string", "maxLength": 40}, "n": {"const": 1}}}
ANSWER |= {"additionalProperties": False}
FORMAT = {"type": "json_schema", "json_schema": {"name": "answer", "schema": ANSWER}}

each_family = pytest.mark.parametrize("name", FAMILIES)


@pytest.fixture(scope="module")
def chats():
    made = []

    @functools.cache
    def chat(name, markers="special"):
        made.append(Chat(f"{{# {FAMILIES[name].hint} #}}{TURNS}", markers))
        return made[-1]

    yield chat
    for one in made:
        one.__exit__()


def thought(name, text="Let me\nsee."):
    return text.join(FAMILIES[name].thinking)


def parse(layout, *cuts):
    parser = Parser(layout)
    pieces = [piece for text in cuts for piece in parser.push(text)] + parser.push("", last=True)
    assert all(getattr(piece, "text", True) for piece in pieces)
    reply = gather(pieces)
    return reply.reasoning, reply.answer, [(call.name, call.arguments, call.finished) for call in reply.calls]


def strict(tool):
    return tool | {"function": tool["function"] | {"strict": True}}


def tool_with(**parameters):
    return {"type": "function", "function": {"name": "weather", "parameters": parameters}}


def test_the_flags_name_the_formats():
    assert {*formats.CALL_FORMATS, "none"} == set(get_args(ToolCallParser))
    assert {*formats.THINKING_FORMATS, "none"} == set(get_args(ReasoningParser))


@each_family
def test_calls_are_read_after_thinking(chats, name):
    chat, family = chats(name), FAMILIES[name]
    assert chat.model.chat.calls is getattr(formats, name.upper())
    reply, choice = chat.say(chat.request(tools=TOOLS), thought(name) + family.calls)
    assert (reply.reasoning, reply.answer, calls_of(reply)) == ("Let me\nsee.", "", CALLS[: family.count])
    assert choice.called and len({call.id for call in reply.calls}) == family.count
    assert all(len(call.id) == 9 and call.id.isalnum() for call in reply.calls) == name.startswith("mistral")
    assert len("Let me\nsee.") < choice.reasoning_tokens <= len(chat.encode(thought(name)))


@each_family
def test_output_cut_anywhere_gives_the_unstreamed_result(chats, name):
    family, rng = FAMILIES[name], random.Random(0)
    tag = "<|python_tag|>" * (name == "llama")  # Without it, calls can only open the answer.
    whole = f"{thought(name)}{family.answer}I'll <look> [now]. \n{tag}{family.calls}\nDone. "
    texts = [thought(name) + family.calls, whole, f" \n{family.calls}{family.calls}", f" {family.answer}Hi\n"]
    for parallel in (True, False):
        layout = chats(name).request(tools=TOOLS, parallel_tool_calls=parallel).layout
        expected = parse(layout, whole)
        assert expected[2] and all(parse(layout, whole[:at], whole[at:]) == expected for at in range(len(whole)))
        for _ in range(20):  # Damaged, and a character at a time.
            text, start = rng.choice(texts), rng.randrange(len(whole))
            text = text[:start] + rng.choice(["", '"', "}", "\\", "<", "\n", family.calls[:9]]) + text[start + 3 :]
            text = text[: rng.choice([None, rng.randrange(len(text))])]
            assert parse(layout, *text) == parse(layout, text), text


@each_family
def test_arguments_stream_and_a_call_cut_short_is_not_finished(chats, name):
    chat, text = chats(name), FAMILIES[name].calls
    request, text = chat.request(tools=TOOLS), text[: text.index("rich") + 4]
    assert gather(Parser(request.layout).push(text)).calls[0].arguments == '{"city": "Zü\\"rich'
    for finish in ("length", "stop"):
        reply, choice = chat.say(request, text, finish)
        assert (choice.finish, choice.called, reply.calls[0].finished) == (finish, False, False)
    assert not chat.say(request, FAMILIES[name].calls, "length")[1].called
    required = chat.request(tools=TOOLS, tool_choice="required")
    assert chat.say(required, text[: text.index("weather")], "length")[0] == Reply()


@each_family
def test_what_is_not_a_call_loses_no_text(chats, name):
    layout, calls = chats(name).request(tools=TOOLS).layout, FAMILIES[name].calls
    for text in (calls.replace("weather", "unknown"), calls[: calls.index("weather") + 3], " {not JSON} <thin\n"):
        assert parse(layout, text) == ("", text, [])
    if name != "qwen_xml":
        _, answer, (broken, *_) = parse(layout, calls.replace('"days": 3', "'days': <three>"))
        assert not broken[2] and "'days': <three>, \"metric\"" in broken[1] + answer


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", '<tool_call>{"arguments":{"city":"a\\nb"},"name":"weather"}</tool_call>'),
        ("hermes", '<tool_call>\n{"name": "weather", "arguments": "{\\"city\\": \\"a\\\\nb\\"}"}\n</tool_call>'),
        ("hermes", '<tool_call>\n{\n  "name": "weather",\n  "arguments": {"city": "a\nb"}\n'),
        ("hermes", '<tool_call>{"name":"weather","arguments":{"city":"a\\nb"},"type":"function"}</tool_call>'),
        ("llama", '{"name": "weather", "parameters": {"city": "a\\nb"}, "type": "function", "id": "1"}'),
        ("qwen_xml", "<function=weather>\n<parameter=city>a\nb</parameter></function>\n</tool_call>"),
        ("llama", '<|python_tag|>{"type": "function", "name": "weather", "parameters": {"city": "a\\nb"}}'),
        ("mistral", '[TOOL_CALLS]weather[CALL_ID]a1b2c3d4e[ARGS]{"city": "a\\nb"}'),
        ("mistral_list", '[TOOL_CALLS] [{"name": "weather", "arguments": {"city": "a\\nb"}, "id": "a1b2c3d4e"}]'),
        ("harmony", ' to=functions.weather<|channel|>commentary json<|message|>{"city":"a\\nb"}<|call|>'),
    ],
)
def test_a_models_habits_are_allowed_for(chats, name, text):
    reply, _ = chats(name).say(chats(name).request(tools=TOOLS), text)
    assert (reply.answer, calls_of(reply)) == ("", [("weather", {"city": "a\nb"})])
    if name.startswith("mistral"):
        assert chats(name).accepts(chats(name).request(tools=TOOLS, tool_choice="required"), text)


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, ' "true" \n', ' "true" \n'),
        ({"type": "string", "pattern": r"\d+"}, "12", "12"),
        ({"type": ["string", "null"]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"oneOf": [{"type": "string"}, {"type": "number"}]}, "12", 12),
        ({"$ref": "#/$defs/code"}, "12", "12"),
        ({"$ref": "#/$defs/loop"}, "12", 12),
        ({"type": "boolean"}, "false", False),
        ({"type": "number"}, "1e999", "1e999"),
        ({"type": "object"}, '{"a": [1]}', {"a": [1]}),
        ({"type": {"odd": 1}, "enum": 3}, "soon", "soon"),
        (True, "[1]", [1]),
    ],
)
def test_values_between_tags_are_typed_by_the_schema(chats, schema, text, value):
    definitions = {"code": {"enum": ["12"]}, "loop": {"$ref": "#/$defs/loop"}}
    request = chats("qwen_xml").request(tools=[tool_with(properties={"x": schema}, **{"$defs": definitions})])
    assert calls_of(chats("qwen_xml").say(request, xml(x=text))[0]) == [("weather", {"x": value})]


def test_a_value_between_tags_may_quote_its_closing_tag(chats):
    chat, file = chats("qwen_xml"), "<bean>\n  <parameter>1</parameter>\n</bean></parameter>"
    layout, text = chat.request(tools=TOOLS).layout, xml(city=file)
    assert parse(layout, *text) == parse(layout, text) == ("", "", [("weather", json.dumps({"city": file}), True)])
    request = chat.request(tools=[strict(tool_with(properties={"x": {"type": "string", "maxLength": 999}}))])
    assert chat.accepts(request, text := xml(x='"a</parameter></function>"'))
    assert calls_of(chat.say(request, text)[0]) == [("weather", {"x": "a</parameter></function>"})]


def test_copies_of_definitions_are_limited(chats):
    def tool(items):
        members = {f"p{most}": {"type": "array", "items": items, "maxItems": most} for most in range(50)}
        return strict(tool_with(properties=members, **{"$defs": {"long": {"description": "x" * 10**5}}}))

    assert chats("qwen_xml").request(tools=[tool({"type": "integer"})]).sampling.grammar
    with pytest.raises(BadRequestError, match="takes the grammar over the limit"):
        chats("qwen_xml").request(tools=[tool({"$ref": "#/$defs/long"})])


@each_family
def test_stops_apply_to_the_answer_only(chats, name):
    chat, family = chats(name), FAMILIES[name]
    request = chat.request(tools=TOOLS, stop=["see", "rich", "!!"])
    assert calls_of(chat.say(request, thought(name) + family.calls)[0]) == CALLS[: family.count]
    for stopping in (request, chat.request(stop="see")):
        reply, choice = chat.say(stopping, f"{thought(name)}{family.answer}Now I see it.", "length")
        assert (reply.reasoning, reply.answer, choice.finish) == ("Let me\nsee.", "Now I ", "stop")


@each_family
def test_without_parallel_calls_the_first_one_ends_the_reply(chats, name):
    chat = chats(name)
    reply, choice = chat.say(chat.request(tools=TOOLS, parallel_tool_calls=False), FAMILIES[name].calls, "length")
    assert (reply.answer, calls_of(reply), choice.finish, choice.called) == ("", CALLS[:1], "stop", True)


def test_a_copied_parser_goes_its_own_way(chats):
    chat, text = chats("hermes"), thought("hermes") + FAMILIES["hermes"].calls
    request, tokens = chat.request(tools=TOOLS), chat.encode(text)
    _, choice = chat.say(request, tokens[:60], None)
    twin = choice.fork()
    assert choice.end("stop").finish and not choice.called
    twin.take(Output(0, [*tokens[60:], END], 0, "stop"), deltas := [])
    assert twin.called and [piece for delta in deltas for piece in delta.pieces][-1] == CallEnd(1)


@pytest.mark.parametrize(
    ("name", "markers"),
    [*((name, "special") for name in FAMILIES), ("hermes", "added"), ("hermes", "spelled"), ("qwen_xml", "spelled")],
)
def test_the_grammar_takes_the_models_format_and_nothing_less(chats, name, markers):
    chat, family = chats(name, markers), FAMILIES[name]
    required = chat.request(tools=TOOLS, tool_choice="required")
    assert chat.accepts(required, family.calls) and chat.accepts(required, thought(name) + family.calls)
    for wrong in ("", thought(name), family.answer + "No.", family.calls.replace("city", "town"), family.calls[:-1]):
        assert not chat.accepts(required, wrong), wrong
    named = chat.request(tools=TOOLS, tool_choice={"type": "function", "function": {"name": "weather_clock"}})
    assert not chat.accepts(named, family.calls)

    free = chat.request(tools=[strict(WEATHER), CLOCK])
    assert chat.accepts(free, family.calls) and chat.accepts(free, f"{thought(name)}{family.answer}Just <text>.")
    assert chat.accepts(free, f"Let me look.\n{family.calls}") == (name != "harmony")
    assert not chat.accepts(free, family.calls.replace("3", "30", 1))

    either = chat.request(tools=TOOLS, response_format=FORMAT)
    for answer in ('{"n": 1}', '{"name": "weather"}', '{ "name":"<function=weather></function>"}', "{}"):
        text = thought(name) + family.answer + answer
        assert chat.accepts(either, text), answer
        assert chat.say(either, text)[0].answer == answer
    assert chat.accepts(either, family.calls) and not chat.accepts(either, family.answer + "Text.")


@each_family
def test_whatever_the_grammar_allows_is_read_as_valid(chats, name):
    members = {
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
        "unit": {"enum": ["1", "true"]},
        "note": {"type": ["string", "null"], "maxLength": 5},
        "essay": {"type": "string", "minLength": 1, "maxLength": 2000},
        "at": {"$ref": "#/$defs/at"},
    }
    schema = {
        "properties": members,
        "required": list(members),
        "$defs": {"at": PLACE | {"additionalProperties": False}},
    }
    tools, rng = [strict(tool_with(**schema)), CLOCK], random.Random(0)
    for chat in [chats(name)] + [chats(name, "spelled")] * (name == "hermes"):
        for fields in ({"tool_choice": "required"}, {"response_format": FORMAT}):
            request = chat.request(tools=tools, **fields)
            for _ in range(6):
                reply, choice = chat.say(request, tokens := chat.sample(request, rng))
                assert choice.called != bool(reply.answer), chat.decode(tokens)
                for called, arguments in calls_of(reply):
                    jsonschema.validate(arguments, schema if called == "weather" else {"maxProperties": 0})
                if reply.answer:
                    assert "response_format" in fields
                    jsonschema.validate(json.loads(reply.answer), ANSWER)


@pytest.mark.parametrize("name", ["hermes", "qwen_xml"])
def test_only_a_strict_tool_is_refused_for_its_schema(chats, name):
    chat, odd = chats(name), {"type": "array", "uniqueItems": True}
    for loose in (
        tool_with(properties=PLACE["properties"] | {"odd": odd}),
        tool_with(properties=[1], required="x", type=7),
        tool_with(properties={"a": {"type": {}}, "b": {"type": []}, "c>": {}}),
        tool_with(
            anyOf=[{"not": {}}], properties={"city": {"$ref": "#"}, "days": {"type": "string", "minLength": "1"}}
        ),
    ):
        assert chat.request(tools=[loose]).sampling.grammar is None
        request = chat.request(tools=[loose], tool_choice="required")
        assert chat.say(request, chat.sample(request, random.Random(0)))[1].called
        with pytest.raises(BadRequestError, match=r"^tools\[1\].function.parameters: "):
            chat.request(tools=[CLOCK, strict(loose)])
    outlined = chat.request(tools=[tool_with(properties=PLACE["properties"] | {"odd": odd})], tool_choice="required")
    assert chat.accepts(outlined, FAMILIES[name].calls)
    assert not chat.accepts(outlined, FAMILIES[name].calls.replace("3", "true", 1))


def test_allowed_tools_narrow_the_grammar_and_not_the_prompt(chats):
    allowed = {"mode": "auto", "tools": [CLOCK, {"type": "web_search"}]}
    chat, choice = chats("hermes"), {"type": "allowed_tools", "allowed_tools": allowed}
    request = chat.request(tools=TOOLS, tool_choice=choice)
    assert request.prompts == chat.request(tools=TOOLS).prompts
    assert chat.accepts(request, "Hi.") and not chat.accepts(request, FAMILIES["hermes"].calls)


def test_a_model_that_knows_no_format_is_kept_from_calling_for_ever():
    def calls(count):
        return "\n".join([written_call("weather_clock")] * count)

    with Chat(TURNS, "spelled") as chat:
        for fields, most in [({}, 1), ({"parallel_tool_calls": True}, 4)]:
            request = chat.request(tools=TOOLS, tool_choice="required", **fields)
            assert chat.accepts(request, calls(most)) and not chat.accepts(request, calls(most + 1))
        assert len(chat.say(chat.request(tools=TOOLS), calls(5))[0].calls) == 5


def test_thinking_that_the_prompt_opens_or_closes():
    opening = "{% if add_generation_prompt %}{{ '</think>' if thinking is false else '<think>\n' }}{% endif %}"
    with Chat(TURNS + opening) as chat:
        request = chat.request(guided_choice=["yes", "no"])
        text = "Not no.\n</think>\n\nyes"
        assert chat.accepts(request, text) and not chat.accepts(request, "yes")
        reply, _ = chat.say(request, text)
        assert (reply.reasoning, reply.answer) == ("Not no.", "yes")
        reply, choice = chat.say(chat.request(), "Still at it", "length")
        assert (reply.reasoning, reply.answer, choice.reasoning_tokens) == ("Still at it", "", len(choice.tokens))
        for off in ({"enable_thinking": False}, {"reasoning_effort": "none"}):
            request = chat.request(guided_choice=["yes"], **off)
            assert request.layout is None and chat.accepts(request, "yes")
        for begun, parts in [("<think>So", ("\nfar", "good")), ("<think></think>So", ("", "\nfar</think>good"))]:
            request = chat.request([*ASK, {"role": "assistant", "content": begun}], continue_final_message=True)
            reply, _ = chat.say(request, [token for each in "\nfar</think>good" for token in chat.encode(each)])
            assert (reply.reasoning, reply.answer) == parts


def test_an_effort_counts_with_thinking_off_unless_it_is_the_switch(chats):
    assert chats("harmony").model.chat.switches(False, "high")["reasoning_effort"] == "high"
    assert chats("harmony").model.chat.switches(False, None)["reasoning_effort"] == "low"
    with Chat("{# 'none' 'high' #}" + TURNS) as chat:
        assert chat.model.chat.switches(False, "high")["reasoning_effort"] == "none"


def test_flags_override_the_template():
    text, source = thought("hermes") + FAMILIES["mistral_list"].calls, f"{{# {FAMILIES['hermes'].hint} #}}{TURNS}"
    with Chat(TURNS, "spelled", tool_call_parser="mistral", reasoning_parser="qwen3") as chat:
        assert chat.request().layout and calls_of(chat.say(chat.request(tools=TOOLS), text)[0]) == CALLS[:2]
    with Chat(source, tool_call_parser="none", reasoning_parser="none") as chat:
        assert chat.request(tools=TOOLS).layout is None and "The forecast." in chat.prompt(tools=TOOLS)
        with pytest.raises(BadRequestError, match="--tool-call-parser none"):
            chat.request(tools=TOOLS, tool_choice="required")
