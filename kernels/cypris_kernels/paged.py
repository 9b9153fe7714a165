"""The arguments that the kernels over the KV cache share."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Tokens:
    """A step's tokens, packed without gaps. Those of one row are adjacent and in order."""

    rows: Tensor  # [tokens] int32
    positions: Tensor  # [tokens] int32


@dataclass(frozen=True)
class PagedKV:
    """One layer's cache. A head's part of a page is contiguous, so that a tile is one stream of bytes."""

    keys: Tensor  # [pages, kv heads, page size, head size]
    values: Tensor
    page_table: Tensor  # [rows, pages per row] int32
    window: int | None = None  # A token attends to this many positions, itself included.
