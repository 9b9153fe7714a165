"""The forms in which `LLM` takes prompts and conversations."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from cypris.calls.style import ChatStyle
from cypris.calls.tools import Layout
from cypris.errors import BadRequestError
from cypris.offline.params import python_body
from cypris.openai.requests import chat_layout, chat_prompt
from cypris.openai.schema import ChatBody, CompletionBody
from cypris.served_model import ServedModel
from cypris.text.chat_template import ChatTemplate
from cypris.text.detokenizer import detokenize

Prompt = str | Sequence[int] | Mapping[str, Any]
Prompts = Prompt | Iterable[Prompt]
Conversation = Sequence[Mapping[str, Any]]

Read = tuple[str | None, CompletionBody, Layout | None]

PROMPT_KEYS = ("prompt", "prompt_token_ids", "cache_salt")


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


def read_prompt(given: Any, body: CompletionBody) -> Read:
    """The prompt's text, if it has any, the body with the prompt in it, and the reply's layout. Tokens beat text."""
    if not isinstance(given, Mapping):
        given = {"prompt" if isinstance(given, str) else "prompt_token_ids": given}
    if strays := [key for key, value in given.items() if key not in PROMPT_KEYS and value is not None]:
        raise BadRequestError(None, f"{strays[0]!r} is not supported: its keys may be {', '.join(PROMPT_KEYS)}")
    text, tokens = given.get("prompt"), given.get("prompt_token_ids")
    fields = {"prompt": text if tokens is None else tokens, "cache_salt": given.get("cache_salt")}
    read = python_body(fields, CompletionBody)
    if not (isinstance(read.prompt, str) if tokens is None else all(type(token) is int for token in read.prompt)):
        raise BadRequestError(None, "a prompt is a string, or a list of token ids")
    return text, replace(body, prompt=read.prompt, cache_salt=read.cache_salt or body.cache_salt), None


def read_conversation(model: ServedModel, messages: Any, body: CompletionBody, fields: dict[str, Any]) -> Read:
    """The same, from the messages and the other `fields` of a chat."""
    bos = {"add_special_tokens": body.add_special_tokens, "add_bos_token": body.add_bos_token}
    chat = python_body(fields | bos | {"messages": messages}, ChatBody)
    tokens = chat_prompt(chat, chat.messages, model)
    return detokenize(model.prompts.vocabulary, tokens), replace(body, prompt=tokens), chat_layout(chat, tokens, model)


def with_template(model: ServedModel, source: str | None) -> ServedModel:
    if source is None:
        if not model.tokenizer_files.chat_template:
            raise ValueError("this model has no chat template: give one as chat_template, or use generate")
        return model
    if "{{" not in source and "{%" not in source:
        raise ValueError("chat_template must be Jinja text. LLM(chat_template=...) also takes a file")
    model = copy.copy(model)
    model.prompts = copy.copy(model.prompts)
    model.prompts.template = ChatTemplate(source, model.tokenizer_files.special_tokens)
    model.chat = ChatStyle(model.prompts, replace(model.tokenizer_files, chat_template=source, tool_template=None))
    return model


def _one_or_many(given: Any) -> list[Any]:
    if isinstance(given, str | bytes | Mapping):
        return [given]
    items = list(given.tolist() if hasattr(given, "tolist") else given)
    return [items] if items and hasattr(items[0], "__index__") else items
