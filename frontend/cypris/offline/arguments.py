"""`LLM`'s keyword arguments are the engine's flags. Its methods know those of vLLM's that they lack."""

import argparse
import json
from collections.abc import Mapping
from typing import Any

from cypris.cli.engine_options import ENGINE_GROUPS, read_engine_options, read_lone_restarts
from cypris.cli.flags import flags_of, read_group
from cypris.cli.parsing import parse
from cypris.spelling import did_you_mean
from cypris_proto.config import EngineConfig, LogConfig, MediaConfig, ModelConfig, ParallelConfig, ReplicaConfig
from cypris_proto.errors import StartupError

GROUPS = (*ENGINE_GROUPS, MediaConfig, ReplicaConfig, LogConfig)

_LACKING_NAMES = "concurrency_limit guided_options_request mm_processor_kwargs priority tokenization_kwargs"
# With the values, beside None, that ask for nothing.
_LACKING: dict[str, tuple[Any, ...]] = dict.fromkeys(_LACKING_NAMES.split(), ([], {}))
_LACKING["chat_template_content_format"] = ("auto", "string", "openai")


def refuse_lacking(method: str, given: Mapping[str, Any]) -> None:
    for name, value in given.items():
        if name not in _LACKING:
            raise TypeError(f"LLM.{method} has no argument {name!r}")
        if value is not None and value not in _LACKING[name]:
            raise ValueError(f"{name}: this release does not support it; leave it out or give None")


def read_arguments(
    given: Mapping[str, Any],
) -> tuple[LogConfig, ModelConfig, EngineConfig, ParallelConfig, tuple[str, ...], int]:
    """Those of `LocalEngine`. None is the same as leaving one out: its variable, the file or its default applies."""
    words = {name: _word(value) for name, value in given.items() if value is not None}
    file = [f"--config={words.pop('config')}"] if "config" in words else []
    try:
        arguments = parse(argparse.ArgumentParser("LLM"), file, GROUPS)
        places = _places(arguments)
        if unknown := [name for name in given if name not in places]:
            raise TypeError(f"LLM has no argument {unknown[0]!r}{did_you_mean(unknown[0], places)}")
        for name, word in words.items():
            setattr(arguments, places[name], word)
        logs, media = read_group(arguments, LogConfig), read_group(arguments, MediaConfig)
        return logs, *read_engine_options(arguments), media.allowed_media_domains, read_lone_restarts(arguments)
    except StartupError as error:
        raise ValueError(str(error)) from None


def _places(arguments: argparse.Namespace) -> dict[str, str]:
    """Each keyword's place among the parsed flags."""
    spellings = {place: place for place in (*vars(arguments), "config") if place != "positional_model"}
    spellings |= {each: flag.field for group in GROUPS for flag in flags_of(group) for each in flag.spellings}
    return {spelling.lstrip("-").replace("-", "_"): place for spelling, place in spellings.items()}


def _word(value: Any) -> str:
    if isinstance(value, dict | list | tuple):
        return json.dumps(value, default=str)
    return str(value).removeprefix("torch.") if type(value).__module__ == "torch" else str(value)
