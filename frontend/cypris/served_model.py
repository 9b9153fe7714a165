"""All that a frontend knows of the model. It comes from the engine, on every connection."""

import random
from collections.abc import Sequence

from msgspec.structs import replace

from cypris.calls.style import ChatStyle
from cypris.errors import ApiError
from cypris.grammar import Checker
from cypris.text.lexicon import Lexicon
from cypris.text.prompts import PromptBuilder
from cypris_proto.engine_messages import Welcome


class ServedModel:
    def __init__(self, welcome: Welcome) -> None:
        self.names = welcome.model_names
        self.source = welcome.model_source
        self.max_model_len = welcome.max_model_len
        self.max_logprobs = welcome.max_logprobs
        self.sampling_defaults = welcome.text.sampling_defaults
        self.tokenizer_files = welcome.text.tokenizer
        self.prompts = PromptBuilder(welcome.text)
        self.lexicon = Lexicon(self.prompts)
        self.chat = ChatStyle(self.prompts, self.tokenizer_files)
        self.end_tokens = sorted({*welcome.text.end_tokens, *self.chat.end_tokens})
        self.grammars = Checker(replace(welcome.text, end_tokens=self.end_tokens))
        self.seeds = random.Random(welcome.seed)

    def resolve_name(self, asked: str | None) -> str:
        return resolve_name(self.names, asked)

    def close(self) -> None:
        """Ends the processes that render its templates and check its grammars."""
        self.prompts.template.close()
        self.grammars.close()


def resolve_name(names: Sequence[str], asked: str | None) -> str:
    """The name to answer under. A request may leave it out."""
    if asked and asked not in names:
        message = f"model: {asked[:200]!r} is not served here; use {' or '.join(map(repr, names))}"
        raise ApiError(404, message, field="model", code="model_not_found")
    return asked or names[0]
