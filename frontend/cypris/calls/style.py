"""One model's way of chatting: its formats, and what its template needs to be given."""

import functools
import re
from dataclasses import replace
from typing import Any, TypeVar

from cypris.calls.abilities import TemplateAbilities, probe
from cypris.calls.conversation import INSTRUCTING, adapt, with_thinking
from cypris.calls.formats import CALL_FORMATS, HERMES, THINKING_FORMATS, CallFormat, Thinking, markers_of
from cypris.calls.tools import Layout, Opening, ToolUse
from cypris.errors import BadRequestError
from cypris.text.chat_template import TemplateRefusalError
from cypris.text.content import Message
from cypris.text.detokenizer import detokenize
from cypris.text.prompt import Prompt
from cypris.text.prompt_builder import PromptBuilder
from cypris_proto.description import TokenizerFiles

Format = TypeVar("Format", CallFormat, Thinking)

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
USUAL_EFFORTS = ("low", "medium", "high")
MOST_UNTAUGHT_CALLS = 4
TAIL_TOKENS = 16  # Enough for a marker of thinking, in any spelling.


class ChatStyle:
    def __init__(self, prompts: PromptBuilder, files: TokenizerFiles) -> None:
        self._prompts, source = prompts, files.chat_template or ""
        # Such models' templates leave it to the tokenizer, as transformers' processors do.
        self.adds_bos = prompts.takes_images
        own = _choose(CALL_FORMATS, files.tool_call_parser, files.tool_template or source)
        self.calls = own or HERMES  # For a model that has no format, or one that is unknown here.
        self.knows_calls, self.parses_calls = own is not None, files.tool_call_parser != "none"
        self._thinking = _choose(THINKING_FORMATS, files.reasoning_parser, source)
        self.thinking = None if files.reasoning_parser == "none" else self._thinking
        self._efforts = [effort for effort in EFFORTS if re.search(f"[\"']{effort}[\"']", source)]
        added, special = prompts.vocabulary.added, prompts.vocabulary.special
        markers = markers_of(self.calls, self._thinking) & added.keys()
        self.controls = {marker: added[marker] for marker in markers if added[marker] in special or marker[0] == "<"}
        self.end_tokens = [added[self.calls.stop_marker]] if self.calls.stop_marker in added else []
        self._thinking_tokens = frozenset(added[marker] for marker in markers_of(None, self._thinking) & markers)
        self._can = functools.cache(functools.partial(probe, prompts.template, knows_format=self.knows_calls))

    def switches(self, thinks: bool | None, effort: str | None) -> dict[str, Any]:
        """The template's variables. Of the efforts that it names, it gets the nearest."""
        if thinks is None and effort is None:
            return {}
        thinks = effort != "none" if thinks is None else thinks
        known = self._efforts if len(self._efforts) > 1 else USUAL_EFFORTS
        variables: dict[str, Any] = {"enable_thinking": thinks, "thinking": thinks}
        if effort or not thinks or "none" in known:
            is_switch = not thinks and "none" in known  # A template that has no such effort gets the one that is asked.
            wanted = EFFORTS.index("none" if is_switch else effort or ("high" if thinks else "none"))
            offered = [one for one in reversed(known) if one != "none" or not thinks]
            variables["reasoning_effort"] = min(offered, key=lambda one: abs(EFFORTS.index(one) - wanted))
        return variables

    def build(
        self, messages: list[Message], use: ToolUse, variables: dict[str, Any], *, add_bos: bool, open_ended: bool
    ) -> Prompt:
        """What the template refuses, such as a schema that it cannot describe, it is given again in a plainer way."""
        build = functools.partial(self._prompts.from_messages, add_bos=add_bos, open_ended=open_ended)
        if self._thinking:
            messages = [with_thinking(message, self._thinking) for message in messages]
        has_tools = bool(use.shown) or any("tool_calls" in turn or turn["role"] == "tool" for turn in messages)
        if not has_tools and not any(turn["role"] in INSTRUCTING for turn in messages[1:]):
            return build(messages, variables)
        if use.shown:
            variables = variables | {"tools": [tool.for_template() for tool in use.shown]}
        refusals = []
        for can in self._ways(use, has_tools):
            try:
                return build(messages, variables, adapt=functools.partial(self._adapt, can, bool(use.shown)))
            except TemplateRefusalError as refusal:
                refusals.append(refusal)
        raise refusals[0]

    def layout(self, prompt: list[int], use: ToolUse, continued: str) -> Layout | None:
        """None if there is nothing to parse. `continued` is the text that the reply goes on from."""
        if not self.parses_calls:
            if use.enforced:
                raise BadRequestError("tool_choice", "calls cannot be enforced with --tool-call-parser none")
            use = ToolUse()
        thinking = (use.allowed and self.calls.channels) or self.thinking
        opening = self._opening(thinking, prompt, continued) if thinking else "answer"
        if not use.allowed and opening == "answer" and not (thinking and thinking.answer):
            return None
        seen = frozenset(self.controls.values()) if use.allowed else self._thinking_tokens
        return Layout(thinking, opening, self.calls, use, seen, self._most_calls(use), continues=bool(continued))

    def _most_calls(self, use: ToolUse) -> int | None:
        """A model that was not taught the format does not know when to stop, once a grammar has made it start."""
        if use.parallel is False or (use.parallel is None and use.required and not self.knows_calls):
            return 1
        return None if self.knows_calls else MOST_UNTAUGHT_CALLS

    def _opening(self, thinking: Thinking, prompt: list[int], continued: str) -> Opening:
        tail = detokenize(self._prompts.vocabulary, prompt[-TAIL_TOKENS:]).rstrip()
        if tail.endswith(thinking.opener):
            return "thinking"
        if continued:
            is_open = continued.lstrip().startswith(thinking.opener) and thinking.closer not in continued
            return "thinking" if is_open else "answer"
        return "answer" if tail.endswith(thinking.answer or thinking.closer) else "start"

    def _ways(self, use: ToolUse, has_tools: bool) -> list[TemplateAbilities]:
        plain = self._can(with_tools=False)
        if not has_tools:
            return [replace(plain, calls=True, results=True)]
        own = [self._can(with_tools=True)] if use.shown and self.knows_calls else []
        return list(dict.fromkeys([*(can for can in own if can.tools), plain, TemplateAbilities()]))

    def _adapt(
        self, can: TemplateAbilities, has_tools: bool, messages: list[Message], variables: dict[str, Any]
    ) -> tuple[list[Message], dict[str, Any]]:
        tools = variables["tools"] if has_tools else []
        return adapt(messages, tools, self.calls, can), variables | ({"tools": None} if tools and not can.tools else {})


def _choose(formats: dict[str, tuple[Format, ...]], flag: str, source: str) -> Format | None:
    """A flag that names a family gets one of its formats, whatever the template says."""
    family = formats.get(flag, formats["auto"])
    found = next((one for one in family if re.search(one.sign, source)), None)
    return found or (None if flag in ("auto", "none") else family[-1])
