"""The forms in which `LLM` takes prompts and conversations."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, cast

from msgspec.structs import replace

from cypris.calls.tools import Layout
from cypris.errors import BadRequestError
from cypris.generation import GenerationRequest
from cypris.images.deferring import NeedsImages
from cypris.offline.images import pictures_of, set_aside
from cypris.offline.params import python_body
from cypris.openai.requests import after_chat_images, chat_layout, chat_prompt, continuation_request, plain_prompt
from cypris.openai.schema import ChatBody, CompletionBody
from cypris.served_model import ServedModel
from cypris.text.detokenizer import detokenize
from cypris.text.prompt import Prompt

GivenPrompt = str | Sequence[int] | Mapping[str, Any]
Prompts = GivenPrompt | Iterable[GivenPrompt]
Conversation = Sequence[Mapping[str, Any]]

PROMPT_KEYS = ("prompt", "prompt_token_ids", "multi_modal_data", "cache_salt")


class Ready(NamedTuple):
    prompt: Prompt
    text: str | None  # None if it was given as tokens.
    body: CompletionBody  # Only its settings count.
    layout: Layout | None = None  # Of the reply.

    def request(self, model: ServedModel) -> GenerationRequest:
        return continuation_request(self.body, model, [self.prompt], self.layout)


Read = Ready | NeedsImages[Ready]


def list_prompts(prompts: Any, token_ids: Any) -> list[Any]:
    if token_ids is None:
        if prompts is None:
            raise TypeError("give prompts or prompt_token_ids")
        return _one_or_many(prompts)
    rows = _one_or_many(token_ids)
    texts = [None] * len(rows) if prompts is None else _one_or_many(prompts)
    if len(texts) != len(rows):
        raise ValueError(f"there are {len(texts)} prompts, but {len(rows)} lists in prompt_token_ids")
    return [{"prompt": text, "prompt_token_ids": row} for text, row in zip(texts, rows, strict=True)]


def list_conversations(messages: Any) -> list[Any]:
    if isinstance(messages, str | Mapping):
        raise TypeError('messages must be a list, such as [{"role": "user", "content": "Hello!"}]')
    items = list(messages)
    return [items] if items and isinstance(items[0], Mapping) else items


def read_prompt(model: ServedModel, given: Any, body: CompletionBody) -> Read:
    """Tokens beat text."""
    if not isinstance(given, Mapping):
        given = {"prompt" if isinstance(given, str) else "prompt_token_ids": given}
    if strays := [key for key, value in given.items() if key not in PROMPT_KEYS and value is not None]:
        raise BadRequestError(None, f"{strays[0]!r} is not supported: its keys may be {', '.join(PROMPT_KEYS)}")
    text, tokens = given.get("prompt"), given.get("prompt_token_ids")
    fields = {"prompt": text if tokens is None else tokens, "cache_salt": given.get("cache_salt")}
    read = python_body(fields, CompletionBody)
    if not (isinstance(read.prompt, str) if tokens is None else all(type(token) is int for token in read.prompt)):
        raise BadRequestError(None, "a prompt is a string, or a list of token ids")
    body = replace(body, cache_salt=read.cache_salt or body.cache_salt)
    if not (pictures := pictures_of(given.get("multi_modal_data"), model)):
        return Ready(plain_prompt(cast(str | list[int], read.prompt), body, model), text, body)
    if not isinstance(written := read.prompt, str):
        raise BadRequestError("multi_modal_data", "images need a prompt of text, and not of token ids")

    def build() -> Ready:
        images = [picture.processed for picture in pictures]
        return Ready(model.prompts.from_text_and_images(written, images, add_bos=body.adds_bos(True)), text, body)

    return NeedsImages(model, pictures, body.cache_salt, build)


def read_conversation(model: ServedModel, messages: Any, body: CompletionBody, fields: dict[str, Any]) -> Read:
    """From the messages and the other `fields` of a chat."""
    shared = {name: getattr(body, name) for name in ("add_special_tokens", "add_bos_token", "cache_salt")}
    messages, pictures = set_aside(messages)
    chat = python_body(fields | shared | {"messages": messages}, ChatBody)
    for (turn, place), picture in pictures.items() if model.abilities.images else ():
        chat.messages[turn]["content"][place] = picture

    def build() -> Ready:
        prompt = chat_prompt(chat, model)
        text = detokenize(model.prompts.vocabulary, prompt.tokens)
        return Ready(prompt, text, body, chat_layout(chat, prompt.tokens, model))

    return after_chat_images(chat, model, build)


def with_template(model: ServedModel, source: str | None) -> ServedModel:
    if source is None:
        if not model.prompts.template.source:
            raise ValueError("this model has no chat template: give one as chat_template, or use generate")
        return model
    if "{{" not in source and "{%" not in source:
        raise ValueError("chat_template must be Jinja text. LLM(chat_template=...) also takes a file")
    return model.with_template(source)


def _one_or_many(given: Any) -> list[Any]:
    if isinstance(given, str | bytes | Mapping):
        return [given]
    items = list(given.tolist() if hasattr(given, "tolist") else given)
    return [items] if items and hasattr(items[0], "__index__") else items
