"""Gathers the tokenizer, chat template, end tokens and sampling defaults that frontends need."""

import logging
import os
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer

from cypris_proto.config import ModelConfig
from cypris_proto.description import TextInterface, TokenizerFiles
from cypris_proto.errors import StartupError
from cypris_workers.checkpoint.files import SMALL_FILES, Repository, read_json, read_text

SLOW_TOKENIZER_FILES = ["*.model", "*.tiktoken", "vocab.*", "merges.txt"]
INHERITED_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")

log = logging.getLogger(__name__)


def read_text_interface(options: ModelConfig, repository: Repository, folder: Path, vocab_size: int) -> TextInterface:
    """`folder` holds the repository's small files."""
    generation = read_json(folder / "generation_config.json", required=False)
    model_config = read_json(folder / "config.json")
    if options.tokenizer:
        repository = Repository(options.tokenizer, download_dir=options.download_dir)
        folder = repository.fetch(SMALL_FILES)
    settings = read_json(folder / "special_tokens_map.json", required=False)
    settings |= {k: v for k, v in read_json(folder / "tokenizer_config.json", required=False).items() if v is not None}
    tokenizer = _load_tokenizer(repository, folder, settings, options.trust_remote_code)

    special = {name: text for name, value in settings.items() if name.endswith("_token") and (text := _text_of(value))}
    # The files often disagree on the end tokens, and stopping too late is the worse mistake.
    end_tokens = _ids(model_config.get("eos_token_id")) | _ids(generation.get("eos_token_id"))
    end_tokens |= _ids(tokenizer.token_to_id(special.get("eos_token", "")))
    files = TokenizerFiles(
        definition=tokenizer.to_str().encode(),
        special_tokens=special,
        bos_id=_bos_id(tokenizer, settings, special),
        chat_template=_given_template(options.chat_template) if options.chat_template else _template(folder, settings),
    )
    defaults = {name: generation[name] for name in INHERITED_SAMPLING if type(generation.get(name)) in (int, float)}
    return TextInterface(vocab_size, files, sorted(end_tokens), defaults)


def _load_tokenizer(repository: Repository, folder: Path, settings: dict[str, Any], trust_code: bool) -> Tokenizer:
    path = folder / "tokenizer.json"
    if not path.exists():
        return _convert_tokenizer(repository, trust_code)
    definition = read_text(path)
    try:
        tokenizer = Tokenizer.from_str(definition)
    except Exception as error:  # The library raises nothing more specific.
        raise StartupError(f"{path} is not a tokenizer: {error}") from None
    # Some fine-tunes list their new tokens in tokenizer_config.json alone.
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    for _, token in sorted(settings.get("added_tokens_decoder", {}).items(), key=lambda entry: int(entry[0])):
        if token["content"] not in known:
            tokenizer.add_tokens([AddedToken(token["content"], **{k: token[k] for k in TOKEN_FLAGS if k in token})])
    return tokenizer


def _convert_tokenizer(repository: Repository, trust_code: bool) -> Tokenizer:
    folder = repository.fetch([*SMALL_FILES, *SLOW_TOKENIZER_FILES, *["*.py"] * trust_code])
    if not any(any(folder.glob(pattern)) for pattern in SLOW_TOKENIZER_FILES):
        raise StartupError(f"{repository.name} has no tokenizer files: name a model that has them with --tokenizer")
    log.info("There is no tokenizer.json, so transformers converts the tokenizer.")
    from transformers import AutoTokenizer  # Takes seconds to import.

    try:
        converted: Tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_code).backend_tokenizer
    except Exception as error:  # Each tokenizer class fails in its own way.
        raise StartupError(f"cannot convert the tokenizer of {repository.name}; try --tokenizer: {error}") from None
    return converted


def _bos_id(tokenizer: Tokenizer, settings: dict[str, Any], special: dict[str, str]) -> int | None:
    tokenizer.no_padding()
    tokenizer.no_truncation()
    sample = tokenizer.encode("a")
    added: int | None = sample.ids[0] if sample.special_tokens_mask[:1] == [1] else None
    if not settings.get("add_bos_token", added is not None):
        return None
    named: int | None = tokenizer.token_to_id(special.get("bos_token", ""))
    return named if added is None else added


def _template(folder: Path, settings: dict[str, Any]) -> str | None:
    if (path := folder / "chat_template.jinja").exists():
        return read_text(path)
    template = settings.get("chat_template") or read_json(folder / "chat_template.json", required=False).get(
        "chat_template"
    )
    if isinstance(template, list):
        template = next((entry["template"] for entry in template if entry["name"] == "default"), None)
    return template if isinstance(template, str) else None


def _given_template(value: str) -> str:
    if os.path.exists(path := os.path.expanduser(value)):
        return read_text(Path(path))
    if "{{" in value or "{%" in value:
        return value
    raise StartupError(f"--chat-template {value!r} is neither a file nor Jinja text")


def _text_of(token: object) -> str | None:
    content = token.get("content") if isinstance(token, dict) else token
    return content if isinstance(content, str) else None


def _ids(value: object) -> set[int]:
    return {token for token in (value if isinstance(value, list) else [value]) if type(token) is int and token >= 0}
