"""All that a frontend knows of the model. It comes from the engine, on every connection."""

import random

from cypris.errors import ApiError
from cypris.text.prompts import PromptBuilder
from cypris_proto.engine_messages import Welcome


class ServedModel:
    def __init__(self, welcome: Welcome) -> None:
        self.names = welcome.model_names
        self.source = welcome.model_source
        self.max_model_len = welcome.max_model_len
        self.max_logprobs = welcome.max_logprobs
        self.end_tokens = welcome.text.end_tokens
        self.sampling_defaults = welcome.text.sampling_defaults
        self.prompts = PromptBuilder(welcome.text)
        self.seeds = random.Random(welcome.seed)

    def resolve_name(self, asked: str | None) -> str:
        """The name to answer under. A request may leave it out."""
        if asked and asked not in self.names:
            message = f"model: {asked[:200]!r} is not served here; use {' or '.join(map(repr, self.names))}"
            raise ApiError(404, message, field="model", code="model_not_found")
        return asked or self.names[0]
