"""Adapters, as the three services speak of them."""

from typing import Literal

from msgspec import Struct

from cypris_proto.description import TextInterface

AdapterKind = Literal["lora", "soft prompt"]

NO_ADAPTER = 0  # In place of an id.
LONGEST_NAME, LONGEST_PATH = 256, 4096  # Characters.


class AdapterSource(Struct, frozen=True):
    kind: AdapterKind
    name: str
    path: str  # A folder on the ranks' machines, or a model id.


class AdapterDescription(Struct, frozen=True):
    """What a rank learns from an adapter's files."""

    digest: str  # Of all that decides what it computes. It salts the prefix cache.
    host_bytes: int  # On this rank.
    virtual_tokens: int = 0  # A soft prompt's. They take the first positions of the context.
    # If it has a tokenizer, a template, end tokens or a vocabulary size of its own. From rank 0.
    text: TextInterface | None = None


class Adapter(Struct, frozen=True):
    """One that is served."""

    id: int  # From 1. No two loads in an engine's life get the same.
    source: AdapterSource
    description: AdapterDescription
    text_key: str = ""  # A digest of `description.text`, so that equal ones are built once. Empty without one.
