"""What a worker learns from a checkpoint, and what the core decides from it."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import astuple

from cypris_proto.images import ImageInterface
from cypris_proto.pooling import PoolingInterface

MOST_VERIFIED = 256  # Beyond so many tokens a step is bound by arithmetic, and a draft costs as much as it could save.


class TokenizerFiles(Struct, frozen=True):
    definition: bytes  # tokenizer.json
    special_tokens: dict[str, str]  # The names that templates use, such as bos_token.
    bos_id: int | None  # The token that opens a prompt, if the model uses one.
    chat_template: str | None
    tool_template: str | None = None  # The one named tool_use, where a checkpoint has several.
    tool_call_parser: str = "auto"
    reasoning_parser: str = "auto"


class TextInterface(Struct, frozen=True):
    """All that a frontend needs to turn text into requests and tokens into text."""

    vocab_size: int
    tokenizer: TokenizerFiles
    end_tokens: list[int]
    sampling_defaults: dict[str, float]


class Abilities(Struct, frozen=True):
    """What a model takes besides text, and what it gives."""

    generates: bool = True
    pooling: PoolingInterface | None = None
    images: ImageInterface | None = None
    why_no_images: str = "this model reads only text"


class LayerGroup(Struct, frozen=True):
    """Layers that share a page table. A page takes the same bytes in every group."""

    window: int | None = None  # A token attends to this many positions, itself included; None is all of them.
    recurrent: bool = False  # Its pages hold a state of a fixed size, in place of KV. Only the last group may be.
    transient: bool = False  # An encoder's: its KV is of no use after the step that writes it.


class Device(Struct, frozen=True):
    """As a rank finds it, once its peers are connected."""

    kind: Literal["cuda", "cpu"]
    name: str
    identity: str  # Ranks with the same one share the device.
    total_bytes: int
    free_bytes: int


def most_lines(step_tokens: int, rows: int, drafts: int) -> int:
    """Of logits in one step: one for each row that samples, and one for each draft."""
    return min(step_tokens, max(rows, min(rows * (1 + drafts), MOST_VERIFIED)))


class Buffer(Struct, frozen=True, omit_defaults=True):
    """Bytes, as coefficients of the sizes that the core chooses."""

    fixed: int = 0
    per_step_token: int = 0
    per_row: int = 0
    per_sampling_row: int = 0  # Or, with drafts, for each line of logits.
    per_position: int = 0
    per_row_position: int = 0

    def __add__(self, other: "Buffer") -> "Buffer":
        return Buffer(*map(sum, zip(astuple(self), astuple(other), strict=True)))

    def beyond(self, other: "Buffer") -> "Buffer":
        """What this needs more, when the two take turns with the same memory."""
        return Buffer(*(max(0, own - others) for own, others in zip(astuple(self), astuple(other), strict=True)))

    def size(self, step_tokens: int, rows: int, length: int, drafts: int = 0) -> int:
        by_step = self.per_step_token * step_tokens + self.per_sampling_row * most_lines(step_tokens, rows, drafts)
        return (
            self.fixed + by_step + self.per_position * length + (self.per_row + self.per_row_position * length) * rows
        )


class MemoryNeeds(Struct, frozen=True):
    """One rank's bytes."""

    weights: int  # On the device.
    context: int  # The process's own, which `Device.free_bytes` already lacks.
    buffers: dict[str, Buffer]  # By the names that the plan shows.
    per_cached_token: int  # In one layer group.
    offloaded: int = 0  # Weights in host memory.
    offloadable: int = 0  # The most that could be there.
    staging: int = 0  # The most that offloading takes on the device, for weights in transit. Part of `weights` then.
    state: int = 0  # One request's, in all recurrent layers.


class RankDescription(Struct, frozen=True):
    share: str  # Of the model, in words: "layers 0-15, 16 of 32 heads".
    device: Device
    host: Device  # Its machine's memory.
    memory: MemoryNeeds


class DrafterDescription(Struct, frozen=True):
    method: Literal["ngram", "draft_model", "eagle3"]
    relative_size: float = 0  # Its weights' bytes over the model's: a first guess at the cost of a pass.
    longest_length: int = 2**31 - 1

    @property
    def has_cache(self) -> bool:
        """Its KV lies beside the model's, under the page numbers of the `widest_group`."""
        return self.method != "ngram"

    @property
    def first_token(self) -> int:
        """An EAGLE head reads each token with the model's features of the one before, and caches it at that one."""
        return int(self.method == "eagle3")

    def behind_after(self, drafts: int) -> int:
        """The most known tokens that it has to read after a step. A head reads all accepted ones again."""
        return drafts + 1 if self.method == "eagle3" else 2


def widest_group(groups: list[LayerGroup]) -> int:
    return max(range(len(groups)), key=lambda group: 0 if groups[group].recurrent else groups[group].window or 2**31)


class ModelDescription(Struct, frozen=True):
    architecture: str
    dtype: str
    default_length: int
    longest_length: int  # What the position encoding reaches.
    layer_groups: list[LayerGroup]
    ranks: list[RankDescription]  # A worker sends its own, and the core joins them.
    heads: int
    kv_heads: int
    parameters: int = 0  # Of the whole model, with a tied table counted once.
    drafter: DrafterDescription | None = None
    abilities: Abilities = Abilities()
    least_step_tokens: int = 0  # Unless the operator chooses, so that its whole spans fit.

    def state_pages(self, page_size: int) -> int:
        """What a request's recurrent state takes. Ranks number their pages alike, so the neediest decides."""
        return max(-(-rank.memory.state // (page_size * rank.memory.per_cached_token)) for rank in self.ranks)


class Forecast(Struct, frozen=True):
    """The description that a start would give, from a process that loads nothing."""

    model: ModelDescription
    assumed_weights: bool  # Their sizes come from the config, and not from their files' headers.


class Sizes(Struct, frozen=True):
    """The core's plan, which workers allocate."""

    max_model_len: int
    rows: int
    step_tokens: int
    page_size: int
    pages: int  # Numbered from 1: page 0 takes the writes of padding tokens.
    host_pages: int = 0  # Slots of the swap space, numbered from 1.
    stages: int = 1
    state_pages: int = 0  # Of each running request, in the recurrent layer group.
    drafts: int = 0  # The most for a row in one step.

    @property
    def lines(self) -> int:
        return most_lines(self.step_tokens, self.rows, self.drafts)
