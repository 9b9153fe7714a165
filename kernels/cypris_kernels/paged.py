"""The arguments that the kernels over the KV cache share."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


@dataclass(frozen=True)
class Tokens:
    """A step's tokens, packed without gaps. Those of one row are adjacent and in order."""

    rows: Tensor  # [tokens] int32
    positions: Tensor  # [tokens] int32
    # [tokens] int32: the last position that each sees, if some see ahead. It lies in the token's run, and never
    # falls along it. A window still counts back from the token's own position.
    reaches: Tensor | None = None
    angle_lines: Tensor | None = None  # [tokens] int32: each one's line of the rotary table, if not its position.

    @property
    def last_seen(self) -> Tensor:
        return self.positions if self.reaches is None else self.reaches

    @property
    def turned_by(self) -> Tensor:
        return self.positions if self.angle_lines is None else self.angle_lines


class Scoring(NamedTuple):
    """How the products of queries and keys become weights."""

    scale: float
    soft_cap: float | None = None  # A scaled score s becomes soft_cap * tanh(s / soft_cap).
    sinks: Tensor | None = None  # [heads], of the queries' type: one more score, with a value of zero.


@dataclass(frozen=True)
class PagedKV:
    """One layer's cache. A head's part of a page is contiguous, so that a tile is one stream of bytes.

    A latent cache has one head, whose values are a view of the keys' first lanes. The keys' scale serves both.

    A value that is not finite is written as 0, and its key as NaN, which spoils just the tokens that see it. A tile of
    a prompt also multiplies later values, by weights of 0, so a NaN among them would spoil earlier tokens, whose pages
    other requests share. The CPU's kernel skips what a token does not see, and needs no such care.
    """

    keys: Tensor  # [pages, kv heads, page size, head size]
    values: Tensor
    page_table: Tensor  # [rows, pages per row] int32
    window: int | None = None  # A token attends to this many positions, itself included.
    # [2, kv heads] float32 and contiguous, if the cache is float8. It holds keys / scales[0] and values / scales[1].
    scales: Tensor | None = None

    @property
    def rotary(self) -> int:
        """The lanes that only the keys have. Any but a latent cache has none."""
        return self.keys.shape[3] - self.values.shape[3]

    def viewed(self, float8_as: torch.dtype) -> tuple[Tensor, Tensor]:
        """The keys and the values, for a kernel that takes float8 as integers."""
        if self.scales is None:
            return self.keys, self.values
        return self.keys.view(float8_as), self.values.view(float8_as)

    def encode(self, part: int, x: Tensor) -> Tensor:
        """What the cache holds for these keys (part 0) or values (1), which are [tokens, kv heads, head size]."""
        if self.scales is not None:
            largest = torch.finfo(self.keys.dtype).max
            x = (x.float() * self.scales[part, :, None].reciprocal()).clamp(-largest, largest)
        return x.to(self.keys.dtype)
