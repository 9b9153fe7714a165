"""How each family of models writes its calls and its thinking. The parser, the grammar and the prompt read these."""

from dataclasses import astuple, dataclass, replace
from typing import Literal

from cypris.text.markers import TAG


@dataclass(frozen=True)
class Form:
    """A call is `head` NAME `middle` ARGUMENTS `tail`. A turn's calls are `begin`, each with `between`, and `end`.

    With an "object" body, name and arguments are the members of one JSON object, and `middle` is the arguments' key.
    """

    body: Literal["object", "json", "xml"]
    head: str
    middle: str
    tail: str = ""
    begin: str = ""
    between: str = ""
    end: str = ""
    id_marker: str = ""  # It and an id may follow the name.

    @property
    def opener(self) -> str:
        """The marker that the calls start with. Without one, they can only open the answer."""
        lead = (self.begin + self.head).strip()
        return match[0] if (match := TAG.match(lead)) else lead

    def around(self, name: str) -> tuple[str, str]:
        """One call's text before and after its arguments."""
        if self.body == "object":
            return f'{self.head}{{"name": "{name}", "{self.middle}": ', "}" + self.tail
        return self.head + name + self.middle, self.tail


@dataclass(frozen=True)
class Thinking:
    sign: str  # A pattern that finds it in a chat template.
    opener: str
    closer: str
    answer: str = ""  # What the answer starts with, in a format that puts all text in channels.
    field: str = "reasoning_content"  # Of a message, where the template looks for it.


@dataclass(frozen=True)
class CallFormat:
    sign: str
    forms: tuple[Form, ...]  # The usual one first.
    stop_marker: str = ""  # It ends a turn of calls, and not every checkpoint lists it as an end token.
    short_ids: bool = False  # Nine letters and digits.
    channels: Thinking | None = None


THINK_TAGS = Thinking("</?think>", "<think>", "</think>")
MISTRAL_THINKING = Thinking(r"\[THINK\]", "[THINK]", "[/THINK]")
CHANNELS = Thinking(
    r"<\|channel\|>analysis",
    "<|channel|>analysis<|message|>",
    "<|end|><|start|>assistant",
    answer="<|channel|>final<|message|>",
    field="thinking",
)

HERMES = CallFormat(
    r"""(?s)<tool_call>.{0,200}["']name\\?["']: """,
    (Form("object", "<tool_call>\n", "arguments", "\n</tool_call>", between="\n"),),
)
QWEN_XML = CallFormat(
    "(?s)<tool_call>.{0,200}<function=",
    (
        Form("xml", "<tool_call>\n<function=", ">\n", "</function>\n</tool_call>", between="\n"),
        Form("xml", "<function=", ">\n", "</function>", between="\n", end="\n</tool_call>"),  # A common slip.
    ),
)
_BARE = Form("object", "", "parameters", between="; ")
LLAMA = CallFormat(
    r'(?s)<\|start_header_id\|>.*"parameters": ', (_BARE, replace(_BARE, begin="<|python_tag|>")), "<|eom_id|>"
)
MISTRAL = CallFormat(r"\[ARGS\]", (Form("json", "[TOOL_CALLS]", "[ARGS]", id_marker="[CALL_ID]"),), short_ids=True)
_LIST = Form("object", "", "arguments", begin="[TOOL_CALLS][", between=", ", end="]")
MISTRAL_LIST = CallFormat(r"\[TOOL_CALLS\]", (_LIST, replace(_LIST, begin="[TOOL_CALLS] [")), short_ids=True)

_CALLS, _CALL, _SEPARATOR, _CALL_END, _CALLS_END = (
    f"<\uff5ctool▁{name}\uff5c>" for name in ("calls▁begin", "call▁begin", "sep", "call▁end", "calls▁end")
)
DEEPSEEK = CallFormat(
    f"(?s){_SEPARATOR}.{{0,200}}```json",
    (Form("json", f"{_CALL}function{_SEPARATOR}", "\n```json\n", f"\n```{_CALL_END}", _CALLS, "\n", _CALLS_END),),
)
DEEPSEEK_31 = CallFormat(_SEPARATOR, (Form("json", _CALL, _SEPARATOR, _CALL_END, _CALLS, "", _CALLS_END),))
HARMONY = CallFormat(
    r"<\|channel\|>commentary",
    (
        Form("json", "<|channel|>commentary to=functions.", " <|constrain|>json<|message|>"),
        Form("json", " to=functions.", "<|channel|>commentary json<|message|>"),
    ),
    "<|call|>",
    channels=CHANNELS,
)

# By the flags' values. A template has the first format whose sign is in it.
CALL_FORMATS = {
    "auto": (HARMONY, QWEN_XML, DEEPSEEK, DEEPSEEK_31, MISTRAL, MISTRAL_LIST, HERMES, LLAMA),
    "hermes": (HERMES,),
    "qwen3_coder": (QWEN_XML,),
    "qwen3_xml": (QWEN_XML,),
    "llama3_json": (LLAMA,),
    "llama4_json": (LLAMA,),
    "mistral": (MISTRAL, MISTRAL_LIST),
    "deepseek_v3": (DEEPSEEK,),
    "deepseek_v31": (DEEPSEEK_31,),
    "openai": (HARMONY,),
}
THINKING_FORMATS = {
    "auto": (CHANNELS, MISTRAL_THINKING, THINK_TAGS),
    **dict.fromkeys(("deepseek_r1", "deepseek_v3", "qwen3", "glm45", "olmo3"), (THINK_TAGS,)),
    "mistral": (MISTRAL_THINKING,),
    "openai_gptoss": (CHANNELS,),
}


def markers_of(calls: CallFormat | None, thinking: Thinking | None) -> set[str]:
    texts = [text for form in calls.forms for text in astuple(form)] if calls else []
    for each in (thinking, calls.channels if calls else None):
        texts += [each.opener, each.closer, each.answer] if each else []
    return set(TAG.findall(" ".join(texts)))
