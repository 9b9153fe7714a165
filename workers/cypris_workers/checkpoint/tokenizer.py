"""Loads the tokenizer that transformers would.

transformers takes seconds to import, so tokenizer.json is used as it is when the other files add nothing to it.
"""

import json
import logging
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from cypris_proto.errors import StartupError
from cypris_proto.text_files import read_text
from cypris_workers.checkpoint.json_files import read_json
from cypris_workers.checkpoint.repository import TOKENIZER_FILES, Repository

SLOW_TOKENIZER_FILES = ["*.model", "*.tiktoken", "vocab.*", "merges.txt"]
OWN_CODE_FILES = ["*.py", "*vocab*", "tokenizer.*"]

Settings = dict[str, Any]

log = logging.getLogger(__name__)


def load_tokenizer(repository: Repository, folder: Path, trust_code: bool) -> tuple[Tokenizer, Settings]:
    """The tokenizer, and tokenizer_config.json with what other files and the tokenizer's class add to it."""
    settings = read_settings(folder)
    tokenizer = _read_definition(path) if (path := folder / "tokenizer.json").exists() else None
    has_code = "auto_map" in settings
    if tokenizer is None or (has_code and trust_code) or not _is_complete(tokenizer, folder, settings):
        try:
            tokenizer, named = _ask_transformers(repository, trust_code)
            settings = named | settings
        except StartupError as error:
            if tokenizer is None and has_code and not trust_code:
                cause = f"the tokenizer of {repository.name} is code that comes with it"
                raise StartupError(f"{cause}: read that code, then allow it with --trust-remote-code") from None
            if tokenizer is None:
                raise
            log.warning("Using tokenizer.json alone, which may differ from the other tokenizer files: %s", error)
    # Fine-tunes often save the trainer's settings, which would silently cut or pad every prompt.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer, settings


def read_settings(folder: Path) -> Settings:
    stated = read_json(folder / "tokenizer_config.json", required=False)
    settings = read_json(folder / "special_tokens_map.json", required=False)
    return settings | {name: value for name, value in stated.items() if value is not None}


def named_tokens(settings: Settings) -> dict[str, str]:
    """bos_token, eos_token and the like."""
    return {name: text for name, value in settings.items() if name.endswith("_token") and (text := _text_of(value))}


def _read_definition(path: Path) -> Tokenizer:
    definition = read_text(path)
    try:
        return Tokenizer.from_str(definition)
    except Exception as error:  # The library raises nothing more specific.
        raise StartupError(f"{path} is not a tokenizer: {error}") from None


def _is_complete(tokenizer: Tokenizer, folder: Path, settings: Settings) -> bool:
    listed = [*read_json(folder / "added_tokens.json", required=False), *named_tokens(settings).values()]
    for key in ("added_tokens_decoder", "additional_special_tokens", "extra_special_tokens"):
        if not isinstance(tokens := settings.get(key) or [], dict | list):
            raise StartupError(f"the {key} of the tokenizer's settings in {folder} is no list of tokens")
        listed += tokens.values() if isinstance(tokens, dict) else tokens
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    normalizer = json.loads(tokenizer.normalizer.__getstate__()) if tokenizer.normalizer else {}
    # Files from before 2024 put a space before every stretch of text, where transformers now follows `legacy`.
    prepends = any(step["type"] == "Prepend" for step in normalizer.get("normalizers", []))
    is_bert = _normalizes_as_bert(normalizer, settings) and tokenizer.post_processor is not None  # It has no end token.
    return ("eos_token" in settings or is_bert) and known.issuperset(map(_text_of, listed)) and not prepends


def _normalizes_as_bert(normalizer: dict[str, Any], settings: Settings) -> bool:
    """As the one that transformers would make from these settings."""
    return bool(
        normalizer.get("lowercase") == settings.get("do_lower_case", True)
        and normalizer.get("strip_accents") == settings.get("strip_accents")
        and normalizer.get("handle_chinese_chars") == settings.get("tokenize_chinese_chars", True)
    )


def _ask_transformers(repository: Repository, trust_code: bool) -> tuple[Tokenizer, Settings]:
    sources = [*SLOW_TOKENIZER_FILES, *OWN_CODE_FILES * trust_code]
    folder = repository.fetch(["config.json", *TOKENIZER_FILES, *sources], unwanted=["modeling_*"])
    if not any(any(folder.glob(pattern)) for pattern in ["tokenizer.json", *sources]):
        raise StartupError(f"{repository.name} has no tokenizer files: name a model that has them with --tokenizer")
    log.info("tokenizer.json is missing or is not all of the tokenizer, so transformers assembles it.")
    from transformers import AutoTokenizer

    try:
        theirs = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_code)
        if not hasattr(theirs, "backend_tokenizer"):
            raise TypeError(f"{type(theirs).__name__} splits text in Python, not with the tokenizers library")
        return Tokenizer.from_str(theirs.backend_tokenizer.to_str()), dict(theirs.special_tokens_map)
    except Exception as error:  # Each tokenizer class fails in its own way.
        raise StartupError(f"cannot convert the tokenizer of {repository.name}; try --tokenizer: {error}") from None


def _text_of(token: object) -> str | None:
    content = token.get("content") if isinstance(token, dict) else token
    return content if isinstance(content, str) else None
