"""The request body. Blocks and tools have too many kinds for structs, and are checked as they are translated."""

import re
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct, field

from cypris.bodies.decoding import Json
from cypris.bodies.fields import Count
from cypris.openai.schema import Effort
from cypris.translation.body import TranslatedBody


class Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Json] | None = None
    clear_at: Literal["never", "next_user_message"] | None = None


class ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(Struct):
    type: str
    budget_tokens: Count | None = None
    display: str | None = None


class OutputFormat(Struct):
    type: Literal["json_schema"]
    schema: Json


class OutputConfig(Struct):
    effort: Effort | None = None
    format: OutputFormat | None = None


class MessagesBody(TranslatedBody, kw_only=True):
    VENDORS_MODELS = re.compile("claude-")
    REFUSED: ClassVar = {
        "compaction": "the server does not compact; ask for a summary in a message",
        "thread": "there are no threads; send the whole conversation",
    }

    messages: Annotated[list[Message], Meta(min_length=1)]
    system: str | list[Json] = ""
    max_tokens: Count | None = None
    stop_sequences: list[str] | None = None
    tools: list[Json] = field(default_factory=list)
    tool_choice: ToolChoice = field(default_factory=lambda: ToolChoice("auto"))
    thinking: Thinking = field(default_factory=lambda: Thinking("disabled"))
    output_config: OutputConfig = field(default_factory=OutputConfig)
    output_format: OutputFormat | None = None  # The older place of output_config.format.
    # These ask nothing of the reply.
    metadata: Any = None
    cache_control: Any = None
