"""What a worker learns from a checkpoint, and what the core decides from it."""

from typing import Literal

from msgspec import Struct


class TokenizerFiles(Struct, frozen=True):
    definition: bytes  # tokenizer.json
    special_tokens: dict[str, str]  # The names that templates use, such as bos_token.
    bos_id: int | None  # The token that opens a prompt, if the model uses one.
    chat_template: str | None


class TextInterface(Struct, frozen=True):
    """All that a frontend needs to turn text into requests and tokens into text."""

    vocab_size: int
    tokenizer: TokenizerFiles
    end_tokens: list[int]
    sampling_defaults: dict[str, float]


class LayerGroup(Struct, frozen=True):
    """Attention layers that share a page table. A page takes the same bytes in every group."""

    window: int | None  # A token attends to this many positions, itself included; None is all of them.


class Device(Struct, frozen=True):
    kind: Literal["cuda", "cpu"]
    name: str
    total_bytes: int
    free_bytes: int


class MemoryNeeds(Struct, frozen=True):
    """One rank's bytes, as coefficients of the sizes that the core chooses."""

    weights: int
    fixed: int
    per_step_token: int
    per_row: int
    per_position: int
    per_row_position: int
    per_cached_token: int  # In one layer group.


class ModelDescription(Struct, frozen=True):
    architecture: str
    dtype: str
    default_length: int
    longest_length: int  # What the position encoding reaches.
    layer_groups: list[LayerGroup]
    text: TextInterface
    device: Device
    memory: MemoryNeeds


class Sizes(Struct, frozen=True):
    """The core's plan, which workers allocate."""

    max_model_len: int
    rows: int
    step_tokens: int
    page_size: int
    pages: int  # Numbered from 1: page 0 takes the writes of padding tokens.
