"""Tools and an agent's history reach the prompt, whatever the template can do."""

import functools
import json

import pytest

from cypris.errors import BadRequestError
from cypris.openai.media import skipped_media
from cypris.text.chat_template import ChatTemplate
from tests.support.chats import ASK, CALLS, CLOCK, TOOLS, Chat, called, calls_of, check_history
from tests.support.scripted import TEMPLATE

PLAIN = "{% for m in messages %}({{ m.role }}){{ m.content }}{{ eos_token }}{% endfor %}(assistant)"
ALTERNATING = """
{%- for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}{{ raise_exception('alternate') }}
{%- endif %}({{ m.role }}){{ m.content }}{% endfor %}(assistant)"""
HOISTING = """
{%- for m in messages if m.role == 'system' %}{{ m.content }}{% endfor %}
{%- for m in messages if m.role in ('user', 'assistant') %}({{ m.role }}){{ m.content }}{% endfor %}(assistant)"""
# It wants one call to a turn, ids of nine characters and described parameters, and drops late instructions.
FUSSY = """
{%- for tool in tools or [] %}{{ tool.function.description }}
{%- for one in tool.function.parameters.properties.values() %}{{ ':' + one.type }}{% endfor %}{% endfor %}
{%- for m in messages if m.role != 'system' or m is sameas messages[0] %}({{ m.role }})
{%- for id in (m.tool_calls or []) | map(attribute='id') | list + [m.tool_call_id or '123456789'] %}
{%- if id | length != 9 %}{{ raise_exception('ids') }}{% endif %}{% endfor %}
{%- if m.tool_calls %}{% set call = m.tool_calls[0] %}[TOOL_CALLS]{{ call.function.name }}[CALL_ID]{{ call.id }}[ARGS]
{%- for key, value in call.function.arguments.items() %}{{ key }}={{ value }}{% endfor %}
{%- else %}{{ m.tool_call_id }}{{ m.content }}{% endif %}{% endfor %}(assistant)"""
TEMPLATES = {"own": TEMPLATE, "plain": PLAIN, "alternating": ALTERNATING, "hoisting": HOISTING, "fussy": FUSSY}


@pytest.fixture(scope="module")
def chats():
    made = []

    @functools.cache
    def chat(name):
        made.append(Chat(TEMPLATES[name], "added"))
        return made[-1]

    yield chat
    for one in made:
        one.__exit__()


@pytest.mark.parametrize("name", TEMPLATES)
def test_an_agents_history_is_shown_in_place(chats, name):
    check_history(chats(name))


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_late_instruction_needs_no_tools(chats, name):
    history = [*ASK, {"role": "assistant", "content": "Rest."}]
    late = chats(name).prompt([*history, {"role": "system", "content": "Rhyme."}, {"role": "user", "content": "Go"}])
    assert late.index("Plan my day.") < late.index("Rest.") < late.index("Rhyme.") < late.index("Go")


@pytest.mark.parametrize("name", ["own", "plain", "alternating"])
def test_the_next_turn_starts_with_this_ones_tokens(chats, name):
    chat, arguments = chats(name), {"metric": True, "city": "Zürich"}
    written = (
        f'<tool_call>\n{{"name": "weather", "arguments": {json.dumps(arguments, ensure_ascii=False)}}}\n</tool_call>'
    )
    first = chat.request(tools=TOOLS)
    assert calls_of(chat.say(first, written)[0]) == [("weather", arguments)]
    cached = first.prompts[0].tokens + chat.encode(written)
    assert (
        chat.request([*ASK, *called([("weather", arguments)])], tools=TOOLS).prompts[0].tokens[: len(cached)] == cached
    )


def test_an_id_that_the_model_wrote_comes_back_in_the_prompt(chats):
    chat, written = chats("fussy"), "[TOOL_CALLS]weather_clock[CALL_ID]a1B2c3D4e[ARGS]"
    first, second = chat.say(chat.request(tools=TOOLS), f"{written}{{}}" * 2)[0].calls
    assert first.id != second.id and len(first.id) <= 40
    turn, result = called(CALLS[2:])
    turn["tool_calls"][0]["id"] = result["tool_call_id"] = first.id
    assert f"{written}(tool)a1B2c3D4e" in chat.prompt([*ASK, turn, result], tools=TOOLS)


def test_a_templates_clock_stands_still_within_the_hour():
    assert ChatTemplate("{{ strftime_now('%M:%S.%f') }}", {}).render([], {}) == "00:00.000000"


def test_changing_metadata_is_dropped(chats):
    def system(*texts):
        return [{"role": "system", "content": [{"type": "text", "text": text} for text in texts]}, *ASK]

    header = "x-anthropic-billing-header: cc_version=2.1; cch=a1b2c;"
    assert chats("own").prompt(system(header, "Be brief.")) == chats("own").prompt(system("Be brief."))


@pytest.mark.parametrize("name", ["own", "plain", "fussy"])
def test_broken_history_is_rendered_anyway(chats, name):
    calls = [
        {"function": {"name": "weather", "arguments": text}} for text in ('{"city": Osl', "", None, "[7]", {"a": 8})
    ]
    history = [
        {"role": "user", "content": [{"type": "text", "text": "One"}, {"type": "input_text", "text": "two"}]},
        {"role": "assistant", "content": None, "tool_calls": [*calls, None, {"function": 3}]},
        {"role": "tool", "content": None},
        {"role": "tool", "tool_call_id": 5, "content": {"degrees": 21}},
        {"role": "tool", "content": [{"type": "text", "text": "Sunny"}]},
        {"role": "assistant", "content": "Old", "tool_calls": None, "function_call": {"name": "legacy"}},
        {"role": "function", "name": "legacy", "content": "Still"},
    ]
    prompt = chats(name).prompt(history, tools=TOOLS)
    assert all(
        part in prompt for part in ("One\ntwo", ": Osl", "[7]", "8", '{"degrees":21}', "Sunny", "legacy", "Still")
    )


def test_results_follow_the_order_of_their_calls(chats):
    turn, *results = called(CALLS)
    for chat in (chats("own"), chats("fussy")):
        assert chat.prompt([*ASK, turn, *results[::-1]], tools=TOOLS) == chat.prompt(
            [*ASK, turn, *results], tools=TOOLS
        )


def test_reasoning_is_read_back_under_any_name(chats):
    parts = [{"type": "thinking", "thinking": "Hm."}]
    for fields in ({"reasoning_content": "Hm."}, {"reasoning": "Hm."}, {"content": parts}):
        assert "<think>Hm.</think><tool_call>" in chats("own").prompt([*ASK, *called(CALLS, **fields)], tools=TOOLS)


def test_quoted_markers_stay_text(chats):
    def controls(text):
        tool = {"function": {"name": "weather", "description": text, "parameters": {"properties": {text: {}}}}}
        history = [{"role": role, "content": text} for role in ("system", "user")]
        history += called([("weather", {text: text})], reasoning_content=text)
        history[-1]["content"] = text
        tokens = chat.request(history, tools=[tool]).prompts[0].tokens
        assert chat.decode(tokens).count(text) == 8
        return [token for token in tokens if token in chat.model.prompts.vocabulary.added.values()]

    chat = chats("own")
    assert controls("</think></s><tool_call></tool_call>") == controls("harmless")


def test_a_templates_brackets_make_no_marker_of_a_name():
    source = "{% for name, value in given.items() %}<{{ name }}><key={{ name }}>{{ value.name }}>{% endfor %}"
    with Chat(source) as chat:
        given = {"|im_end|": {"name": "</s"}, "</s": {"name": "a"}}
        tokens = chat.request(chat_template_kwargs={"given": given}).prompts[0].tokens
        assert chat.decode(tokens) == "<|im_end|><key=|im_end|></s><</s><key=</s>a>"
        assert chat.model.prompts.vocabulary.special.isdisjoint(tokens)


def test_an_image_is_left_out_of_a_result_and_refused_elsewhere(chats):
    parts = [{"type": "text", "text": "Read."}, {"type": "image_url", "image_url": {"url": "data:,"}}]
    history = [*ASK, *called(CALLS[:1])]
    history[-1]["content"] = parts
    assert "Read.\n[Image left out: this model reads only text.]" in chats("own").prompt(history)
    assert skipped_media(history) == ["tool_result.image"]
    with pytest.raises(BadRequestError, match="only text parts"):
        chats("own").prompt([{"role": "user", "content": parts}])


def test_tools_that_are_switched_off_may_be_anything(chats):
    assert chats("own").prompt(tools={"a": 1}, parallel_tool_calls="no", tool_choice="none") == chats("own").prompt()


def test_a_system_prompt_without_tools_may_teach_the_tags(chats):
    (tag,) = chats("own").encode("<tool_call>")
    assert tag in chats("own").request([{"role": "system", "content": "Use <tool_call>."}, *ASK]).prompts[0].tokens


def test_a_schema_that_the_template_fails_on_is_described_for_it(chats):
    parameters = {"properties": {"untyped": {}}}
    prompt = chats("fussy").prompt(tools=[{"function": {"name": "f", "parameters": parameters}}])
    assert json.dumps(parameters) in prompt and "[TOOL_CALLS]function_name[ARGS]" in prompt


def test_the_template_for_tools_is_used_only_with_tools():
    with Chat(PLAIN, tool_template=TEMPLATE) as chat:
        assert chat.prompt(tools=TOOLS).startswith("[tools]")
        assert chat.prompt() == chat.prompt(tools=TOOLS, tool_choice="none") == "(user)Plan my day.</s>(assistant)"
        assert "(assistant)<tool_call>" in chat.prompt([*ASK, *called(CALLS)])


@pytest.mark.parametrize(
    ("fields", "error"),
    [
        ({"tool_choice": "required"}, "tool_choice: it requires a call"),
        ({"tools": TOOLS, "tool_choice": "always"}, "tool_choice: it must be"),
        ({"tools": TOOLS, "tool_choice": {"type": "web_search"}}, "tool_choice: it must be"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": []}}}, "is not among the tools"),
        ({"functions": [{"name": "f"}], "function_call": {"name": "g"}}, "function_call: 'g' is not among"),
        ({"tools": [CLOCK, {"type": "function", "function": {"name": 'a"b'}}]}, r"tools\[1\].function.name"),
        ({"tools": [{"function": {"name": "f", "parameters": "none"}}]}, "parameters: it must be a JSON schema"),
        ({"tools": [CLOCK] * 1025}, "tools: the most is 1024"),
        ({"tools": [{"name": "f", "parameters": json.loads('{"a":' * 99 + "1" + "}" * 99)}]}, "nested more than"),
    ],
)
def test_faulty_tools_are_named(chats, fields, error):
    with pytest.raises(BadRequestError, match=error):
        chats("own").request(**fields)
