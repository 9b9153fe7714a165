"""Gathers the tokenizer, chat template, end tokens and sampling defaults that frontends need."""

import logging
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from cypris_proto.config import ModelConfig
from cypris_proto.description import TextInterface, TokenizerFiles
from cypris_proto.sampling import MAX_REPETITION_PENALTY, MAX_TEMPERATURE, MIN_REPETITION_PENALTY
from cypris_proto.text_files import read_text
from cypris_workers.checkpoint.given_template import given_template, named_template
from cypris_workers.checkpoint.json_files import read_json
from cypris_workers.checkpoint.repository import TOKENIZER_FILES, TOOL_TEMPLATE, Repository
from cypris_workers.checkpoint.tokenizer import Settings, load_tokenizer, named_tokens
from cypris_workers.vision.wiring import find_wiring

INHERITED_SAMPLING = {
    "temperature": (0, MAX_TEMPERATURE),
    "top_k": (-1, 2**31),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (MIN_REPETITION_PENALTY, MAX_REPETITION_PENALTY),
}

log = logging.getLogger(__name__)


def read_text_interface(options: ModelConfig, repository: Repository, folder: Path, vocab_size: int) -> TextInterface:
    """`folder` holds the repository's small files."""
    generation = read_json(folder / "generation_config.json", required=False)
    # The files often disagree on the end tokens, and stopping too late is the worse mistake.
    config = read_json(folder / "config.json")
    end_tokens = end_tokens_in(config) | end_tokens_in(generation)
    if isinstance(text_config := config.get("text_config"), dict):
        end_tokens |= end_tokens_in(text_config)
    end_names = wiring.end_tokens if (wiring := find_wiring(config)) else ()
    return build_text_interface(
        options, vocab_size, lambda: _read_tokenizer(options, repository, folder), end_tokens, generation, end_names
    )


def build_text_interface(
    options: ModelConfig,
    vocab_size: int,
    own_tokenizer: Callable[[], tuple[Tokenizer, Settings]],
    end_tokens: set[int],
    generation: dict[str, Any],
    end_names: Collection[str] = (),
) -> TextInterface:
    """`own_tokenizer` is called unless --tokenizer or --tokenizer-revision replaces it.

    Its settings are as in tokenizer_config.json: bos_token, eos_token, add_bos_token, and the templates as text.
    `generation` is as in generation_config.json.
    """
    if options.tokenizer or options.tokenizer_revision:
        name = options.tokenizer or options.model
        revision = options.tokenizer_revision or (options.revision if name == options.model else None)
        repository = Repository(name, revision, options.download_dir, options.use_modelscope)
        tokenizer, settings = _read_tokenizer(options, repository, repository.fetch(TOKENIZER_FILES))
    else:
        tokenizer, settings = own_tokenizer()
    special = named_tokens(settings)
    end_tokens = end_tokens | named_end_token(tokenizer, special) | _ids([*map(tokenizer.token_to_id, end_names)])
    given = options.chat_template
    files = TokenizerFiles(
        definition=tokenizer.to_str().encode(),
        special_tokens=special,
        bos_id=find_bos(tokenizer, settings, special),
        chat_template=given_template(given) if given else settings.get("chat_template"),
        tool_template=None if given else settings.get("tool_template"),
        tool_call_parser=options.tool_call_parser,
        reasoning_parser=options.reasoning_parser,
    )
    return TextInterface(vocab_size, files, sorted(end_tokens), sampling_defaults(generation))


def _read_tokenizer(options: ModelConfig, repository: Repository, folder: Path) -> tuple[Tokenizer, Settings]:
    tokenizer, settings = load_tokenizer(repository, folder, options.trust_remote_code)
    if options.chat_template:
        return tokenizer, settings
    if not options.language_model_only:  # The tokenizer's own template may have no place for images.
        settings = settings | _processor_template(folder)
    return tokenizer, settings | read_templates(folder, settings)


def _processor_template(folder: Path) -> Settings:
    for name in ("chat_template.json", "processor_config.json"):
        if template := read_json(folder / name, required=False).get("chat_template"):
            return {"chat_template": template}
    return {}


def read_templates(folder: Path, settings: Settings) -> dict[str, str | None]:
    return {
        "chat_template": _template(folder, settings, "default", "chat_template.jinja"),
        "tool_template": _template(folder, settings, "tool_use", TOOL_TEMPLATE),
    }


def sampling_defaults(generation: dict[str, Any]) -> dict[str, float]:
    defaults = {}
    for name, (lowest, highest) in INHERITED_SAMPLING.items():
        if type(value := generation.get(name)) in (int, float) and lowest <= generation[name] <= highest:
            defaults[name] = generation[name]
        elif value is not None:
            log.warning(
                "Ignoring %s=%r in generation_config.json: it is not from %g to %g.", name, value, lowest, highest
            )
    return defaults


def find_bos(tokenizer: Tokenizer, settings: dict[str, Any], special: dict[str, str]) -> int | None:
    sample = tokenizer.encode("a")
    added: int | None = sample.ids[0] if sample.special_tokens_mask[:1] == [1] else None
    if not settings.get("add_bos_token", added is not None):
        return None
    named: int | None = tokenizer.token_to_id(special.get("bos_token", ""))
    return named if added is None else added


def _template(folder: Path, settings: dict[str, Any], name: str, file: str) -> str | None:
    if (path := folder / file).exists():
        return read_text(path)
    holder = settings if settings.get("chat_template") else read_json(folder / "chat_template.json", required=False)
    return named_template(holder.get("chat_template"), name)


def named_end_token(tokenizer: Tokenizer, special: dict[str, str]) -> set[int]:
    return _ids(tokenizer.token_to_id(special.get("eos_token", "")))


def end_tokens_in(config: dict[str, Any]) -> set[int]:
    return _ids(config.get("eos_token_id"))


def _ids(value: object) -> set[int]:
    listed = value if isinstance(value, list) else [value]
    return {token for token in listed if type(token) is int and 0 <= token < 2**31}
