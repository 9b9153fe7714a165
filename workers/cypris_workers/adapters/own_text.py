"""An adapter's own tokenizer, templates and end tokens. What it lacks is the base model's."""

import json
from pathlib import Path
from typing import Any, Required, TypedDict

import msgspec
from msgspec.structs import replace
from tokenizers import AddedToken, Tokenizer

from cypris_proto.description import TextInterface, TokenizerFiles
from cypris_proto.errors import StartupError
from cypris_workers.checkpoint.json_files import read_json
from cypris_workers.checkpoint.repository import Repository
from cypris_workers.checkpoint.text import end_tokens_in, find_bos, named_end_token, read_templates, sampling_defaults
from cypris_workers.checkpoint.tokenizer import (
    SLOW_TOKENIZER_FILES,
    Settings,
    load_tokenizer,
    named_tokens,
    read_settings,
)

GENERATION = "generation_config.json"
VOCABULARY_FILES = ["tokenizer.json", *SLOW_TOKENIZER_FILES]
LARGEST_TEMPLATE = 2**20
# Not used in serving: prompts get their first token from `bos_id`, and are never cut or padded.
IDLE_PARTS = ("post_processor", "truncation", "padding")


class _Added(TypedDict, total=False):
    content: Required[str]
    single_word: bool
    lstrip: bool
    rstrip: bool
    normalized: bool
    special: bool


class BaseText(msgspec.Struct, frozen=True):
    served: TextInterface
    shipped_template: str | None  # The checkpoint's. --chat-template replaces it, and so a trainer's copy of it too.
    trust_code: bool


def gather_text(base: BaseText, repository: Repository, folder: Path, vocab_size: int) -> TextInterface:
    theirs = Tokenizer.from_str(base.served.tokenizer.definition.decode())
    tokenizer, files = _read_tokenizer(base, repository, folder)
    _check_template(tokenizer, theirs, files.chat_template or "", vocab_size)
    generation = read_json(folder / GENERATION, required=False)
    ends = {token for token in base.served.end_tokens if tokenizer.id_to_token(token) == theirs.id_to_token(token)}
    ends |= named_end_token(tokenizer, files.special_tokens) | end_tokens_in(generation)
    defaults = base.served.sampling_defaults | sampling_defaults(generation)
    return TextInterface(vocab_size, files, sorted(token for token in ends if token < vocab_size), defaults)


def _check_template(tokenizer: Tokenizer, theirs: Tokenizer, template: str, vocab_size: int) -> None:
    """Other added tokens may lack rows: one for padding often does, and so do some of the base's own."""
    for token, added in sorted(tokenizer.get_added_tokens_decoder().items()):
        if token >= vocab_size and added.content in template and theirs.token_to_id(added.content) is None:
            raise StartupError(
                f"its chat template writes the added token {added.content!r}, but it has no row of the embedding for "
                "it: save it with save_embedding_layers=True"
            )


def _read_tokenizer(base: BaseText, repository: Repository, folder: Path) -> tuple[Tokenizer, TokenizerFiles]:
    files, settings = base.served.tokenizer, read_settings(folder)
    if files_among(folder, VOCABULARY_FILES) or (base.trust_code and "auto_map" in settings):
        tokenizer, settings = load_tokenizer(repository, folder, base.trust_code)
    else:
        _add_tokens(tokenizer := Tokenizer.from_str(files.definition.decode()), folder, settings)
        settings = {"add_bos_token": files.bos_id is not None} | settings
    if _essence(definition := tokenizer.to_str().encode()) != _essence(files.definition):
        files = replace(files, definition=definition)

    templates = read_templates(folder, settings)
    if any(len(template or "") > LARGEST_TEMPLATE for template in templates.values()):
        raise StartupError(f"its chat template is longer than the limit of {LARGEST_TEMPLATE} characters")
    if templates["chat_template"] not in (None, "", base.shipped_template):
        files = replace(files, **templates)
    elif base.shipped_template == files.chat_template and templates["tool_template"]:
        files = replace(files, tool_template=templates["tool_template"])

    # Trainers name a token for padding, which matters only to a template that writes it.
    used = f"bos_token eos_token {files.chat_template} {files.tool_template}"
    special = {name: text for name, text in files.special_tokens.items() if tokenizer.token_to_id(text) is not None}
    special |= {name: text for name, text in named_tokens(settings).items() if name in used}
    return tokenizer, replace(files, special_tokens=special, bos_id=find_bos(tokenizer, settings, special))


def _add_tokens(tokenizer: Tokenizer, folder: Path, settings: Settings) -> None:
    """For an adapter that lists its new tokens, and leaves the vocabulary to the base."""
    plain = read_json(folder / "added_tokens.json", required=False)
    try:
        ids = msgspec.convert(plain, dict[str, int])
        described = msgspec.convert(settings.get("added_tokens_decoder", {}), dict[int, _Added], str_keys=True)
    except msgspec.ValidationError as error:
        raise StartupError(f"its list of added tokens is not valid: {error}") from None
    listed = {token: _Added(content=text) for text, token in ids.items()} | described
    for token, entry in sorted(listed.items()):
        if tokenizer.token_to_id(text := entry["content"]) is None:
            tokenizer.add_tokens([AddedToken(**entry)])
        if tokenizer.token_to_id(text) != token:
            raise StartupError(f"it gives {text!r} the id {token}, which does not fit the base: add its tokenizer.json")


def _essence(definition: bytes) -> dict[str, Any]:
    """transformers writes "" for some of the model's settings that were null."""
    parts = {part: value for part, value in json.loads(definition).items() if part not in IDLE_PARTS}
    return parts | {"model": {name: value for name, value in parts["model"].items() if value not in (None, "")}}


def files_among(folder: Path, patterns: list[str]) -> list[Path]:
    return [path for pattern in patterns for path in folder.glob(pattern) if path.is_file()]
