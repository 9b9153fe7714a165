"""The model as one request sees it: alone, or under an adapter. It all comes from the engine."""

import random
from collections.abc import Sequence
from copy import copy
from typing import NamedTuple, Self

from msgspec.structs import replace

from cypris.calls.style import ChatStyle
from cypris.grammar import Checker
from cypris.text.lexicon import Lexicon
from cypris.text.prompt_builder import PromptBuilder
from cypris_proto.adapters import Adapter
from cypris_proto.description import TextInterface
from cypris_proto.engine_messages import Welcome


class Limits(NamedTuple):
    """What replicas of one model may differ in, as during a rolling update."""

    max_model_len: int
    max_logprobs: int
    longest_span: int

    @classmethod
    def least_of(cls, welcomes: Sequence[Welcome]) -> Self:
        return cls(
            min(each.max_model_len for each in welcomes),
            min(each.max_logprobs for each in welcomes),
            min(each.longest_span for each in welcomes),
        )


class ServedModel:
    """It never changes, so a request that holds one is not touched by what is loaded or unloaded meanwhile."""

    def __init__(self, welcome: Welcome) -> None:
        self.identity = object()  # Its copies share this, and a model that is loaded later does not.
        self.names = welcome.model_names
        self.source = welcome.model_source
        self.adapter: Adapter | None = None  # Each engine has its own id for it.
        self.max_model_len = welcome.max_model_len  # What a soft prompt leaves of it.
        self.max_logprobs = welcome.max_logprobs
        self.abilities, self.longest_span = welcome.abilities, welcome.longest_span
        self._seeds = random.Random(welcome.seed)
        self._take_text(welcome.text, PromptBuilder(welcome.text, None, self.abilities.images))

    def with_text(self, text: TextInterface) -> Self:
        """It takes long enough to keep off the event loop. The copy has processes of its own to `close`."""
        model = copy(self)
        model._take_text(text, PromptBuilder(text, self.prompts, self.abilities.images))
        return model

    def with_template(self, source: str) -> Self:
        model = copy(self)
        model.prompts = self.prompts.with_template(source)
        model.chat = ChatStyle(model.prompts, replace(self.tokenizer_files, chat_template=source, tool_template=None))
        return model

    def with_limits(self, limits: Limits) -> Self:
        model = copy(self)
        model.max_model_len, model.max_logprobs, model.longest_span = limits
        return model

    def with_adapter(self, adapter: Adapter) -> Self:
        model = copy(self)
        model.names, model.source, model.adapter = [adapter.source.name], adapter.source.path, adapter
        model.max_model_len -= adapter.description.virtual_tokens
        return model

    def seed_for(self, asked: int | None) -> int:
        """Requests that bring none draw from one stream, in the order in which they ask."""
        return self._seeds.getrandbits(63) if asked is None else asked

    def reply_name(self, asked: str | None) -> str:
        """A request may leave the name out, or give one that the model only stands in for."""
        return asked if asked and asked in self.names else self.names[0]

    def close(self) -> None:
        """Ends the idle processes that render its templates and check its grammars. Others end with this object."""
        self.prompts.template.close()
        self.grammars.close()

    def _take_text(self, text: TextInterface, prompts: PromptBuilder) -> None:
        self.sampling_defaults = text.sampling_defaults
        self.tokenizer_files = text.tokenizer
        self.prompts = prompts
        self.lexicon = Lexicon(prompts)
        self.chat = ChatStyle(prompts, text.tokenizer)
        self.end_tokens = sorted({*text.end_tokens, *self.chat.end_tokens})
        self.grammars = Checker(replace(text, end_tokens=self.end_tokens))
