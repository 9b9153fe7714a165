"""The request bodies."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from cypris.bodies.fields import Count, ModelBody, OneOrSeveralTexts, PromptBody, SamplingBody

Messages = Annotated[list[dict[str, Any]], Meta(min_length=1)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class StreamOptions(Struct):
    include_usage: bool | None = None  # True once the object is sent.
    continuous_usage_stats: bool | None = None


class GenerationBody(SamplingBody, kw_only=True):
    stream: bool = False
    stream_options: StreamOptions | None = None
    echo: bool = False
    logprobs: Count | bool = False
    prompt_logprobs: Count | None = None
    return_tokens_as_token_ids: bool | None = None


class CompletionBody(GenerationBody, kw_only=True):
    prompt: OneOrSeveralTexts
    max_tokens: Count | None = 16


class ChatBody(GenerationBody, kw_only=True):
    """Other dialects translate to it. Tools, and an assistant turn's `tool_calls`, have OpenAI's chat shapes.

    That turn's reasoning is `reasoning_content`. `enable_thinking` sets the template's switch, whatever its name.
    """

    messages: Messages
    add_generation_prompt: bool | None = None  # True, unless the final message is continued.
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    documents: list[dict[str, Any]] | None = None
    tools: list[dict[str, Any]] = field(default_factory=list)
    tool_choice: str | dict[str, Any] | None = None
    functions: list[dict[str, Any]] = field(default_factory=list)
    function_call: str | dict[str, Any] | None = None
    reasoning_effort: Effort | None = None
    enable_thinking: bool | None = None
    parallel_tool_calls: bool | None = None
    include_reasoning: bool = True
    max_completion_tokens: Count | None = None
    top_logprobs: Count = 0

    def is_slow(self) -> bool:
        return True  # A template is a program.


class TokenizeBody(PromptBody, kw_only=True):
    """A text, or those of a chat's fields that shape its prompt."""

    prompt: str | None = None
    messages: Messages | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    documents: list[dict[str, Any]] | None = None
    tools: list[dict[str, Any]] = field(default_factory=list)
    tool_choice: str | dict[str, Any] | None = None
    functions: list[dict[str, Any]] = field(default_factory=list)
    function_call: str | dict[str, Any] | None = None
    reasoning_effort: Effort | None = None
    enable_thinking: bool | None = None

    def is_slow(self) -> bool:
        return True

    def as_chat(self) -> ChatBody:
        return ChatBody(**{name: getattr(self, name) for name in self.__struct_fields__ if name != "prompt"})


class DetokenizeBody(ModelBody, kw_only=True):
    tokens: list[int]
