"""What the runner, the memory plan and the ranks' shares know of a model, whatever its family."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from cypris_proto.errors import StartupError
from cypris_workers.layers.rotary import Rotary

LARGEST_HEAD = 256


@dataclass(frozen=True)
class Recurrence:
    """The layers that carry a state in place of attention, and its shape."""

    layers: list[int]
    channels: int
    modes: int
    taps: int

    @property
    def channel_words(self) -> int:
        """Of float32: the scan's modes, and the convolution's last inputs."""
        return self.modes + self.taps - 1


@dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    architecture: str
    vocab_size: int
    hidden: int
    mlp_width: int  # Of a dense MLP. A `Costly` block states its own needs.
    heads: int
    kv_heads: int
    head_size: int
    windows: list[int | None]  # Per layer; None attends to everything.
    rotary: Rotary  # It also has the model's lengths.
    window_rotary: Rotary | None = None  # In its place, for the layers with a window.
    rotary_size: int  # The leading lanes of a head that turn. 0 for none.
    # For each pair of those lanes, the axis of an image's positions that turns it: time, row or column. Or empty.
    rotary_axes: tuple[int, ...] = ()
    looks_ahead: bool = False  # Whether the tokens of a whole span see one another.
    least_step_tokens: int = 0  # For those spans.
    is_encoder: bool = False  # Each prompt is one such span, in which a window reaches as far ahead as back.
    generates: bool = True  # Otherwise it has no head, and only pools.
    has_segments: bool = False  # Whether it embeds which of two texts a token is in.
    head_norm: bool = False  # Whether keys are normalized before they are cached.
    latent: bool = False  # The cache has one line for all heads: `head_size` lanes, and then the rotary ones.
    recurrence: Recurrence | None = None
    tied_head: bool
    dtype: str | None
    overflows_float16: bool = False
    narrowed_dtype: torch.dtype = torch.bfloat16  # What a float32 checkpoint runs in, on a card.

    def __post_init__(self) -> None:
        if wrong := [window for window in self.windows if window and not 0 < window < 2**31]:
            raise StartupError(f"config.json has a sliding window of {wrong[0]} tokens: it may have 1 to {2**31 - 1}")

    def without_dense_mlps(self) -> "DecoderConfig":
        """With the least width that does not limit the number of ranks."""
        return replace(self, mlp_width=self.heads)

    def angle_tables(self, length: int, device: torch.device) -> dict[int, Tensor]:
        """By layer."""
        if not self.rotary_size:
            return {}
        table = self.rotary.table(self.rotary_size, length, device)
        windowed = self.window_rotary.table(self.rotary_size, length, device) if self.window_rotary else table
        return {layer: windowed if window else table for layer, window in enumerate(self.windows)}

    @property
    def angle_bytes(self) -> int:
        """Per position."""
        return 4 * self.rotary_size * (2 if self.window_rotary else 1)


def check_heads(heads: int, kv_heads: int, head_size: int) -> None:
    if heads % kv_heads:
        raise StartupError(f"config.json has {heads} attention heads, which {kv_heads} KV heads do not divide")
    if head_size % 2 or not 4 <= head_size <= LARGEST_HEAD:
        raise StartupError(f"the head size is {head_size}; even sizes from 4 to {LARGEST_HEAD} are supported")
