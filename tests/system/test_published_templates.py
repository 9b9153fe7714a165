"""Real models' chat templates, as trl ships them. What one writes for a call is what its model was trained to write."""

import dataclasses
import json

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from cypris.calls import formats
from tests.formats.tools import environment
from tests.support.chats import ASK, CALLS, SPECIAL_TOKENS, TOOLS, Chat, calls_of, check_history
from tests.support.image_prompts import Frontend
from tests.support.vlms import draw, user, write_tiny_vlm

pytestmark = pytest.mark.clients

# By template: its format, the marker that ends a turn, and whether it shows the thinking of a turn of calls.
NATIVE = {
    "qwen2_5": (formats.HERMES, "<|im_end|>", False),
    "qwen3": (formats.HERMES, "<|im_end|>", True),
    "qwen3_thinking_2507": (formats.HERMES, "<|im_end|>", True),
    "qwen3_coder": (formats.QWEN_XML, "<|im_end|>", False),
    "qwen3_5_think": (formats.QWEN_XML, "<|im_end|>", True),
    "nemotron_3_nano": (formats.QWEN_XML, "<|im_end|>", True),
    "llama3_1": (formats.LLAMA, "<|eot_id|>", False),
    "llama3_2": (formats.LLAMA, "<|eot_id|>", False),
    "mistral_medium_3_5": (formats.MISTRAL, "</s>", True),
    "deepseekv3_v4": (formats.DEEPSEEK, "<\uff5cend", False),
    "deepseekv3_v6": (formats.DEEPSEEK_31, "<\uff5cend", False),
    "gptoss": (formats.HARMONY, "<|call|>", True),
}
OTHERS = ["deepseekv3", "deepseek_r1_distill", "smollm2", "gemma", "gemma3", "phi3", "llama3", "mistral", "glm4moe"]


@pytest.fixture(scope="module")
def read():
    (folder,) = environment("trl").parents[1].glob("lib/python*/site-packages/trl/chat_templates")
    return lambda name: (folder / f"{name}.jinja").read_text()


def check_round_trip(source, kind, end, thinks):
    """transformers renders a turn of calls. It is accepted, read back, and then starts the next turn's prompt."""
    calls = CALLS[:1] if kind in (formats.LLAMA, formats.HARMONY) else CALLS
    encode = (lambda value: json.dumps(value, ensure_ascii=False)) if "▁" in kind.sign else dict
    listed = [
        {"id": f"{number:09}", "type": "function", "function": {"name": name, "arguments": encode(arguments)}}
        for number, (name, arguments) in enumerate(calls)
    ]
    thought = dict.fromkeys(["reasoning_content", "thinking"], "Let me see.") if thinks else {}
    turn = {"role": "assistant", "content": "", "tool_calls": listed} | thought
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "Fine."} for call in listed]
    tools = [{**tool, "function": {"description": "", "parameters": {}} | tool["function"]} for tool in TOOLS]
    prompt, whole = render_jinja_template(
        [ASK, [*ASK, turn, *results]], tools, chat_template=source, add_generation_prompt=True, **SPECIAL_TOKENS
    )[0]
    opening = prompt.partition("Plan my day.")[2]
    written = whole.partition(f"Plan my day.{opening}")[2].partition(end)[0]

    with Chat(source) as chat:
        assert chat.model.chat.calls is kind
        reply, _ = chat.say(chat.request(tools=TOOLS), written)
        assert (reply.reasoning, reply.answer, calls_of(reply)) == ("Let me see." * thinks, "", calls)
        assert chat.accepts(chat.request(tools=TOOLS, tool_choice="required"), written)

        echoed = [{"id": call.id, "function": {"name": call.name, "arguments": call.arguments}} for call in reply.calls]
        history = [*ASK, {"role": "assistant", "reasoning": reply.reasoning, "tool_calls": echoed}]
        history += [{"role": "tool", "tool_call_id": call.id, "content": "Fine."} for call in reply.calls]
        # A template may write today's date, so only what follows the question is compared.
        first, second = (chat.prompt(each, tools=TOOLS).partition("Plan my day.")[2] for each in (ASK, history))
        assert second.startswith(first + written + end)


@pytest.mark.parametrize("name", NATIVE)
def test_a_turn_of_calls_goes_round(read, name):
    check_round_trip(read(name), *NATIVE[name])


@pytest.mark.parametrize("name", [*NATIVE, *OTHERS])
def test_an_agents_history_is_shown(read, name):
    with Chat(read(name)) as chat:
        check_history(chat)


@pytest.mark.parametrize(
    ("name", "fields", "shown"),
    [
        ("qwen3", {"enable_thinking": False}, "<think>\n\n</think>\n\n"),
        ("deepseekv3_v6", {"reasoning_effort": "low"}, "<think>"),
        ("gptoss", {"reasoning_effort": "minimal"}, "Reasoning: low"),
        ("gptoss", {"reasoning_effort": "xhigh"}, "Reasoning: high"),
        ("mistral_medium_3_5", {"reasoning_effort": "low"}, '"reasoning_effort": "high"'),
        ("mistral_medium_3_5", {"enable_thinking": True}, '"reasoning_effort": "high"'),
    ],
)
def test_the_switches_of_thinking_reach_the_template(read, name, fields, shown):
    with Chat(read(name)) as chat:
        assert shown in chat.prompt(**fields) and shown not in chat.prompt()


def test_a_schema_that_the_template_fails_on_is_described_for_it(read):
    parameters = {"properties": {"level": {"enum": [1, 2], "default": 1}}}
    with Chat(read("gptoss")) as chat:
        assert json.dumps(parameters) in chat.prompt(tools=[{"function": {"name": "f", "parameters": parameters}}])


@pytest.mark.parametrize(
    ("name", "family"),
    [
        ("idefics3", "idefics3"),
        ("smolvlm", "smolvlm"),
        ("llava_next", "llava_next"),
        ("gemma3", "gemma3"),
        ("qwen2_5_vl", "qwen2_5_vl"),
    ],
)
def test_images_lie_where_transformers_puts_them(read, tmp_path, name, family):
    tiny = write_tiny_vlm(tmp_path, family)
    tiny.family = dataclasses.replace(tiny.family, template=read(name))
    system, reply = user("Be brief.") | {"role": "system"}, user("Shapes.") | {"role": "assistant"}
    with Frontend(tmp_path, template=read(name)) as frontend:
        for messages in ([user("Why?")], [system, user(draw(), "What? "), reply, user("And\n", draw(30, 70), draw())]):
            assert frontend.chat(messages).tokens == tiny.chat_inputs(messages)["input_ids"][0].tolist()
        calls = [{"id": "a", "type": "function", "function": {"name": "look", "arguments": {}}}]
        result = user("Seen.", draw()) | {"role": "tool", "tool_call_id": "a"}
        prompt = frontend.chat([user("Look."), {"role": "assistant", "content": "", "tool_calls": calls}, result])
        assert len(prompt.images) == 1 and "Seen." in frontend.spell(prompt)
