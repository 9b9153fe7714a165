"""The one prompt builder: text, token ids or messages become token ids that the model accepts."""

import copy
import secrets
from collections.abc import Callable
from itertools import chain
from typing import Any, Self

import tokenizers

from cypris.errors import BadRequestError
from cypris.images.placing import Placer
from cypris.images.processors import Processed, open_processor
from cypris.text.chat_template import ChatTemplate
from cypris.text.markers import Markers
from cypris.text.prompt import Prompt
from cypris.text.sharing import build_like
from cypris.text.template_process import MOST_CHARACTERS
from cypris.text.vocabulary import Vocabulary
from cypris_proto.description import TextInterface
from cypris_proto.images import ImageInterface

DEEPEST_NESTING = 64
MOST_VALUES = 2**20  # They go to the template's process in one piece, and encoding that holds the GIL.

Messages = list[dict[str, Any]]
Reshape = Callable[[Messages, dict[str, Any]], tuple[Messages, dict[str, Any]]]


class PromptBuilder:
    def __init__(
        self, text: TextInterface, like: "PromptBuilder | None" = None, images: ImageInterface | None = None
    ) -> None:
        """It shares what it can with the one that it is `like`."""
        files = text.tokenizer
        self._definition = files.definition
        self.tokenizer: tokenizers.Tokenizer = (
            build_like(files.definition, like.tokenizer, like._definition)
            if like
            else tokenizers.Tokenizer.from_buffer(files.definition)
        )
        processor = open_processor(images) if images else None
        reserved = (processor.reserved, processor.words) if processor else ((), ())
        templates = f"{files.chat_template} {files.tool_template}"
        self._markers = Markers(self.tokenizer, files.definition, templates, *reserved)
        self._placer = processor and Placer(processor, text, self.tokenizer, self._markers)
        self._special_tokens = files.special_tokens
        self.vocab_size = text.vocab_size
        self.bos_id = files.bos_id
        self.vocabulary = Vocabulary(self.tokenizer)
        self.template = self._open_template(files.chat_template, files.tool_template)

    @property
    def takes_images(self) -> bool:
        return self._placer is not None

    def with_template(self, source: str) -> Self:
        builder = copy.copy(self)
        builder.template = self._open_template(source, None)
        return builder

    def from_text(self, text: str, *, add_bos: bool) -> list[int]:
        _check_size("prompt", text)
        return self._finish("prompt", self._markers.encode_plain(text), add_bos)

    def from_text_and_images(
        self,
        text: str,
        images: list[Processed],
        *,
        add_bos: bool = True,
        placeholders: bool = True,
        open_ended: bool = False,
    ) -> Prompt:
        """The images come first, unless the text has the family's placeholder for each, and `placeholders` count.

        An `open_ended` prompt lacks what some families put after a question.
        """
        if not images:
            return Prompt(self.from_text(text, add_bos=add_bos))
        assert self._placer
        _check_size("prompt", text)
        marked = self._placer.mark_text(text, len(images), placeholders=placeholders)
        prompt = self._placer.place("prompt", marked, images, add_bos=add_bos, open_ended=open_ended)
        return self._checked("prompt", prompt)

    def from_messages(
        self,
        messages: Messages,
        variables: dict[str, Any],
        *,
        add_bos: bool,
        open_ended: bool = False,
        adapt: Reshape | None = None,
    ) -> Prompt:
        """An `open_ended` prompt stops with the last message's content, so that the model continues it.

        `adapt` runs once quoted markers are disguised, so those that it writes are real.
        """
        images: list[Processed] = []
        if self._placer:
            messages = [self._placer.mark_message(message, images) for message in messages]
        _check_values([messages, variables])
        # Templates look for thinking in the assistant's text, and a system prompt may teach a way to call by hand.
        tagged = ("assistant",) if variables.get("tools") else ("assistant", "system", "developer")
        messages = [self._disguised(message, keeps_tags=message["role"] in tagged) for message in messages]
        variables = _disguise_all(self._markers, variables)
        if adapt:
            messages, variables = adapt(messages, variables)
        text = (self._render_open if open_ended else self.template.render)(messages, variables)
        _check_size("messages", text)
        if self._placer:
            prompt = self._placer.place("messages", text, images, add_bos=add_bos, open_ended=open_ended)
            return self._checked("messages", prompt)
        return Prompt(self._finish("messages", self._markers.encoder_for(text)(text), add_bos))

    def check_image_count(self, count: int, field: str = "messages") -> None:
        assert self._placer
        self._placer.check_count(field, count)

    def check_ids(self, field: str, tokens: list[int]) -> list[int]:
        if tokens and not 0 <= min(tokens) <= max(tokens) < self.vocab_size:
            stray = next(token for token in tokens if not 0 <= token < self.vocab_size)
            raise BadRequestError(field, f"token {stray} is outside the vocabulary, 0 to {self.vocab_size - 1}")
        return tokens

    def _checked(self, field: str, prompt: Prompt) -> Prompt:
        self.check_ids(field, prompt.tokens)
        return prompt

    def _open_template(self, source: str | None, tool_source: str | None) -> ChatTemplate:
        if not self._placer:
            return ChatTemplate(source, self._special_tokens, tool_source)
        processor = self._placer.processor
        # One that is no token is not disguised, and a user's could be taken for the template's.
        placeholder = None if self.tokenizer.token_to_id(processor.placeholder) is None else processor.placeholder
        source = source or processor.template
        return ChatTemplate(source, self._special_tokens, tool_source, placeholder, processor.written)

    def _disguised(self, message: dict[str, Any], *, keeps_tags: bool) -> dict[str, Any]:
        if keeps_tags:
            content = self._markers.disguise_special(message["content"])
            return self._disguised(message | {"content": ""}, keeps_tags=False) | {"content": content}
        return _disguise_all(self._markers, message)  # type: ignore[no-any-return]

    def _render_open(self, messages: Messages, variables: dict[str, Any]) -> str:
        """The space after the mark shows whether the template trims content."""
        *earlier, last = messages
        mark = secrets.token_hex(16)
        rendered = self.template.render([*earlier, last | {"content": f"{last['content']}{mark} "}], variables)
        text, found, rest = rendered.partition(mark)
        if not found:
            raise BadRequestError("continue_final_message", "the chat template leaves the final message out")
        return text if rest.startswith(" ") else text.rstrip()

    def _finish(self, field: str, tokens: list[int], add_bos: bool) -> list[int]:
        if add_bos and self.bos_id is not None and tokens[:1] != [self.bos_id]:
            tokens.insert(0, self.bos_id)
        return self.check_ids(field, tokens)


def _check_size(field: str, text: str) -> None:
    if len(text) > MOST_CHARACTERS:
        raise BadRequestError(field, f"{len(text)} characters are more than the limit of {MOST_CHARACTERS}")


def _check_values(level: list[Any]) -> None:
    count = 0
    for _ in range(DEEPEST_NESTING + 1):
        inner = [one.values() if isinstance(one, dict) else one for one in level if isinstance(one, dict | list)]
        if (count := count + sum(map(len, inner))) > MOST_VALUES:
            raise BadRequestError("messages", f"with the tools, they hold more than the limit of {MOST_VALUES} values")
        if not (level := list(chain.from_iterable(inner))):
            return
    raise BadRequestError("messages", f"values are nested more than {DEEPEST_NESTING} deep")


def _disguise_all(markers: Markers, value: Any, key: str = "") -> Any:
    if isinstance(value, list):
        return [_disguise_all(markers, item) for item in value]
    if isinstance(value, dict):
        return {markers.disguise_name(name): _disguise_all(markers, one, name) for name, one in value.items()}
    if isinstance(value, str):
        return markers.disguise_name(value) if key == "name" else markers.disguise(value)
    return value
