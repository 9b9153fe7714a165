"""Divides a step's attention into items of similar cost, on the host.

Items name tokens, never positions: the kernels read true positions from the device, so the lengths
given here may be upper bounds. The costliest items come first, which keeps the last wave short. A list
is padded with empty items, all zero, and always ends in one.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from cypris_kernels import card
from cypris_kernels.attention.tiles import Heads, decode_tile, prefill_tile

Ints = NDArray[np.int32]

ITEM_FIELDS = 4
DECODE_PROGRAMS_PER_MULTIPROCESSOR = 4
SHORTEST_SPLIT = 128  # Positions. Below this, merging costs more than splitting saves.
MOST_SPLITS = 64


@dataclass(frozen=True)
class DecodeWork:
    items: Tensor  # [items, 4] int32: token, row, split, splits. A token's splits are adjacent.
    arrivals: Tensor  # [items, kv heads] int32. Counts finished splits, and is all zero between launches.


@dataclass(frozen=True)
class Work:
    decode: DecodeWork
    prefill: Tensor | None  # [items, 4] int32: first token, row, tokens, the tile's number in its run.


class WorkPlanner:
    def __init__(self, heads: Heads) -> None:
        self._tile_tokens = prefill_tile(heads).rows // heads.group
        self._tile_positions = decode_tile(heads).positions
        self._extra_splits = card.current().multiprocessors * DECODE_PROGRAMS_PER_MULTIPROCESSOR // heads.kv

    def most_decode_items(self, sequences: int) -> int:
        return min(sequences + self._extra_splits, sequences * MOST_SPLITS) + 1

    def most_prefill_items(self, tokens: int, sequences: int) -> int:
        return tokens // self._tile_tokens + sequences + 1

    def decode_items(self, tokens: Ints, rows: Ints, lengths: Ints) -> Ints:
        """Split each single token's context so that the card is full however few tokens there are."""
        span = max(SHORTEST_SPLIT, -(-int(lengths.sum()) // max(1, self._extra_splits)))
        span = -(-span // self._tile_positions) * self._tile_positions
        splits = np.minimum(-(-lengths // span), MOST_SPLITS)
        owner, split = _spread(splits, np.argsort(-lengths // splits, kind="stable"))
        return np.stack([tokens[owner], rows[owner], split, splits[owner]], axis=1)

    def prefill_items(self, first_tokens: Ints, rows: Ints, counts: Ints, lengths: Ints) -> Ints:
        """Cut each run of `counts` tokens, which ends at position `lengths`, into tiles."""
        owner, tile = _spread(-(-counts // self._tile_tokens), np.arange(len(counts)))
        offset = tile * self._tile_tokens
        left = counts[owner] - offset
        items = np.stack([first_tokens[owner] + offset, rows[owner], np.minimum(left, self._tile_tokens), tile], axis=1)
        return items[np.argsort(left - lengths[owner], kind="stable")]


def _spread(parts: Ints, order: NDArray[np.intp]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """For every part of every owner, taken in `order`: the owner, and the part's number within it."""
    ordered = parts[order]
    owner = np.repeat(order, ordered)
    return owner, np.arange(len(owner)) - np.repeat(np.cumsum(ordered) - ordered, ordered)
