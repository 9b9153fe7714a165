"""A node has another working directory, and would take a missing `models/mine` for an id on the hub."""

import os

from msgspec.structs import replace

from cypris_proto.launch import NodeLaunch


def absolute(text: str) -> str:
    is_path = text.startswith(("./", "../")) or os.path.exists(text) or os.path.exists(text.rpartition(":")[0])
    return os.path.abspath(text) if is_path else text


def with_absolute_paths(launch: NodeLaunch) -> NodeLaunch:
    model, adapters, speculation = launch.model, launch.engine.adapters, launch.engine.speculation
    model = replace(
        model,
        model=absolute(model.model),
        tokenizer=model.tokenizer and absolute(model.tokenizer),
        chat_template=model.chat_template and absolute(model.chat_template),
        download_dir=model.download_dir and os.path.abspath(os.path.expanduser(model.download_dir)),
    )
    adapters = replace(
        adapters, lora_modules=_named(adapters.lora_modules), prompt_adapters=_named(adapters.prompt_adapters)
    )
    if speculation.speculative_model and not speculation.looks_up:
        speculation = replace(speculation, speculative_model=absolute(speculation.speculative_model))
    return replace(launch, model=model, engine=replace(launch.engine, adapters=adapters, speculation=speculation))


def _named(entries: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(f"{name}={absolute(path)}" for name, _, path in (entry.partition("=") for entry in entries))
