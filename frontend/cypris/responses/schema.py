"""The request body. Items and tools have too many kinds for structs, and are checked as they are translated."""

import re
from typing import Annotated, ClassVar, Literal

from msgspec import Meta, Struct, field

from cypris.bodies.decoding import Json
from cypris.errors import BadRequestError
from cypris.openai.schema import Effort
from cypris.translation.body import TranslatedBody

_NO_LOGPROBS = "responses have no logprobs here; use /v1/chat/completions"


class ReasoningOptions(Struct):
    effort: Effort | None = None
    summary: str | None = None


class TextOptions(Struct):
    format: Json | None = None
    verbosity: str | None = None


class ResponsesBody(TranslatedBody, kw_only=True):
    VENDORS_MODELS = re.compile(r"gpt-\d|o\d|codex-")
    REFUSED: ClassVar = {
        "background": "a response runs only while its request is open; leave it out",
        "conversation": "there are no conversation objects; use previous_response_id",
        "prompt": "there are no stored prompts; use instructions",
        "top_logprobs": _NO_LOGPROBS,
    }

    input: str | list[Json] = field(default_factory=list)
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: Annotated[int, Meta(ge=1)] | None = None
    truncation: Literal["auto", "disabled"] = "disabled"
    tools: list[Json] = field(default_factory=list)
    tool_choice: Literal["auto", "required", "none"] | Json = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningOptions = field(default_factory=ReasoningOptions)
    text: TextOptions = field(default_factory=TextOptions)
    include: list[str] = field(default_factory=list)
    # These are only echoed.
    metadata: Json = field(default_factory=dict)
    prompt_cache_key: str | None = None
    user: str | None = None

    def __post_init__(self) -> None:
        if "message.output_text.logprobs" in self.include:
            raise BadRequestError("include", _NO_LOGPROBS)

    def items(self) -> list[Json]:
        return [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
