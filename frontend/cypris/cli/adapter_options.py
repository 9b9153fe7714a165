"""Reads the adapter options, whose lists come in Aphrodite's shapes and in vLLM's."""

import json
from collections.abc import Iterator
from typing import Any

from cypris.cli.flags import Given, build_group, decode_json
from cypris.cli.legacy import drop_idle, drop_off
from cypris_proto.config import AdapterConfig
from cypris_proto.errors import StartupError

LISTS = ("lora_modules", "prompt_adapters")
ADAPTER_SWITCHES = ("enable_lora", "enable_prompt_adapter", *LISTS)
FOR_LORA = ("max_loras", "max_lora_rank", "lora_extra_vocab_size")
FOR_SOFT_PROMPTS = ("max_prompt_adapters", "max_prompt_adapter_token")
RECORD_KEYS = {"name", "path", "local_path", "base_model_name"}


def read_adapters(given: dict[str, Given], notes: list[str]) -> AdapterConfig:
    """`notes` gains what has no effect."""
    drop_off(given, ADAPTER_SWITCHES)
    for field in given.keys() & LISTS:
        given[field] = given[field]._replace(word=json.dumps(list(_entries(given[field].word, given[field].source))))
    switches = build_group(AdapterConfig, {field: given[field] for field in given.keys() & ADAPTER_SWITCHES})
    if not switches.lora_slots:
        idle = FOR_LORA if switches.soft_prompt_slots else (*FOR_LORA, "max_cpu_loras")
        notes += drop_idle(given, idle, "without --enable-lora")
    if not switches.soft_prompt_slots:
        notes += drop_idle(given, FOR_SOFT_PROMPTS, "without --enable-prompt-adapter")
    adapters = build_group(AdapterConfig, given)
    if (count := len(adapters.named())) > adapters.max_cpu_loras:
        raise StartupError(f"{count} adapters are named, but --max-cpu-loras lets {adapters.max_cpu_loras} be loaded")
    return adapters


def _entries(value: Any, source: str) -> Iterator[str]:
    """Each as NAME=PATH: from that, from a map of names to paths, or from a record with a name and a path."""
    if isinstance(value, list):
        for item in value:
            yield from _entries(item, source)
    elif isinstance(value, dict):
        for name, path in _pairs(value, source):
            if not isinstance(name, str) or not isinstance(path, str) or "=" in name:
                raise StartupError(f"{source}: an adapter's name and path are text, and its name has no =")
            yield f"{name}={path}"
    elif value is None:
        return
    elif not isinstance(value, str):
        raise StartupError(f"{source} takes adapters as NAME=PATH")
    elif value.lstrip().startswith(("[", "{")):
        yield from _entries(decode_json(value, source), source)
    elif value:
        yield value


def _pairs(fields: dict[str, Any], source: str) -> list[tuple[Any, Any]]:
    fields = {key: value for key, value in fields.items() if value is not None}  # As in Aphrodite's sample file.
    if not fields.keys() & RECORD_KEYS:
        return list(fields.items())
    if unknown := [key for key in fields if key not in RECORD_KEYS]:
        raise StartupError(f"{source}: an adapter has a name, a path and a base_model_name, but no {unknown[0][:80]!r}")
    if "name" not in fields or not (path := fields.get("path", fields.get("local_path"))):
        raise StartupError(f"{source}: an adapter needs both a name and a path")
    return [(fields["name"], path)]
