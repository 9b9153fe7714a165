"""The one prompt builder: text, token ids or messages become token ids that the model accepts."""

from collections.abc import Callable
from typing import Any

import tokenizers

from cypris.errors import BadRequestError
from cypris.text.chat_template import ChatTemplate
from cypris.text.markers import Markers
from cypris.text.vocabulary import Vocabulary
from cypris_proto.description import TextInterface

MOST_CHARACTERS = 2**22
DEEPEST_NESTING = 64


class PromptBuilder:
    def __init__(self, text: TextInterface) -> None:
        self._tokenizer = tokenizers.Tokenizer.from_buffer(text.tokenizer.definition)
        self._markers = Markers(self._tokenizer)
        self.vocab_size = text.vocab_size
        self.bos_id = text.tokenizer.bos_id
        self.vocabulary = Vocabulary(self._tokenizer)
        self.template = ChatTemplate(text.tokenizer.chat_template, text.tokenizer.special_tokens)

    def from_text(self, text: str, *, add_bos: bool) -> list[int]:
        _check_size("prompt", text)
        return self._finish("prompt", self._encode(text), add_bos)

    def from_messages(self, messages: list[dict[str, Any]], variables: dict[str, Any], *, add_bos: bool) -> list[int]:
        disguise = self._markers.disguise
        text = self.template.render(_map_strings(disguise, messages), _map_strings(disguise, variables))
        _check_size("messages", text)
        tokens = self._markers.encode(text) if self._markers.has_disguises(text) else self._encode(text)
        return self._finish("messages", tokens, add_bos)

    def check_ids(self, field: str, tokens: list[int]) -> list[int]:
        if tokens and not 0 <= min(tokens) <= max(tokens) < self.vocab_size:
            stray = next(token for token in tokens if not 0 <= token < self.vocab_size)
            raise BadRequestError(field, f"token {stray} is outside the vocabulary, 0 to {self.vocab_size - 1}")
        return tokens

    def _encode(self, text: str) -> list[int]:
        # Of the library's encoders, the batched ones release the GIL.
        tokens: list[int] = self._tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return tokens

    def _finish(self, field: str, tokens: list[int], add_bos: bool) -> list[int]:
        if add_bos and self.bos_id is not None and tokens[:1] != [self.bos_id]:
            tokens.insert(0, self.bos_id)
        return self.check_ids(field, tokens)


def _check_size(field: str, text: str) -> None:
    if len(text) > MOST_CHARACTERS:
        raise BadRequestError(field, f"{len(text)} characters are more than the limit of {MOST_CHARACTERS}")


def _map_strings(change: Callable[[str], str], value: Any, depth: int = 0) -> Any:
    if depth > DEEPEST_NESTING:
        raise BadRequestError("messages", f"values are nested more than {DEEPEST_NESTING} deep")
    if isinstance(value, list):
        return [_map_strings(change, item, depth + 1) for item in value]
    if isinstance(value, dict):
        return {change(key): _map_strings(change, item, depth + 1) for key, item in value.items()}
    return change(value) if isinstance(value, str) else value
