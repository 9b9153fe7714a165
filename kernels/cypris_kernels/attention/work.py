"""Divides a step's attention into items of similar cost, on the host.

Items name tokens, never their positions: the kernels read true positions from the device, so the
lengths given here may be upper bounds. The costliest items come first, which keeps the last wave
short. A list is padded with empty items, all zero, and always ends in one.

A single token's result may be computed in parts, which meet in consecutive slots of a scratch buffer:
first those over a prefix that it shares with other tokens, then the splits of the rest of its context.
"""

from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from cypris_kernels import invariance
from cypris_kernels.attention.tiles import Heads, attention_tile, deep_decode_tile

Ints = NDArray[np.int32]

DECODE_FIELDS = 7  # token, row, split, splits, positions shared, first slot, slots
PREFILL_FIELDS = 3  # first token, row, tokens
SHARED_FIELDS = 6  # row, first member, members, start, end, split
MEMBER_FIELDS = 2  # token, first slot

DECODE_PROGRAMS_PER_MULTIPROCESSOR = 4
SHORTEST_SPLIT = 256  # Positions. Below this, merging costs more than splitting saves.
SHORTEST_DEEP_SPLIT = 128  # The same, for programs that each have a multiprocessor to themselves.
LONGEST_UNSPLIT = 320  # The first split brings the merge, which takes as long as some 200 positions.
MOST_SPLITS = 32
LEAST_SAVING = 8192  # Positions that sharing must save reading, to pay for its kernel and its merges.


@dataclass(frozen=True)
class SharedWork:
    items: Tensor
    members: Tensor


@dataclass(frozen=True)
class Work:
    """Lists are int32, an item to a line."""

    decode: Tensor
    prefill: Tensor | None
    shared: SharedWork | None
    slots: int
    arrivals: Tensor  # [slots, groups of heads] int32. Counts finished splits, and is all zero between launches.


class Prefix(NamedTuple):
    members: NDArray[np.intp]  # Indices among the single tokens.
    length: int  # Whole pages, before every member's own position.


class SinglesPlan(NamedTuple):
    decode: Ints
    shared: Ints | None = None
    members: Ints | None = None


class WorkPlanner:
    def __init__(self, heads: Heads) -> None:
        self._splits_contexts = not invariance.required()
        self._prefill_tokens = attention_tile("prefill", heads).rows // heads.group
        self._shared_tokens = attention_tile("shared", heads).rows // heads.group
        self.alignment = max(
            attention_tile("decode", heads).positions, attention_tile("shared", heads).positions
        )  # Of a prefix's length.
        self._wave, self._deep_tile = heads.wave, cache(partial(deep_decode_tile, heads))
        # A program that widens float8 waits for it at every tile, and a second one works meanwhile.
        self._shared_wave = self._wave * (2 if heads.cache_bytes == 1 else 1)

    def most_decode_items(self, sequences: int) -> int:
        if not self._splits_contexts:
            return sequences + 1
        return min(sequences + self._wave * DECODE_PROGRAMS_PER_MULTIPROCESSOR, sequences * MOST_SPLITS) + 1

    def most_prefill_items(self, tokens: int, sequences: int) -> int:
        return tokens // self._prefill_tokens + sequences + 1

    def most_shared_items(self, sequences: int) -> int:
        return sequences // min(2, self._shared_tokens) + sequences // self._shared_tokens + self._shared_wave + 1

    def most_slots(self, sequences: int) -> int:
        return self.most_decode_items(sequences) + sequences + min(sequences, self._shared_tokens) * self._shared_wave

    def plan_runs(self, first_tokens: Ints, rows: Ints, counts: Ints, lengths: Ints) -> Ints:
        """Cut each run of `counts` tokens, which ends at position `lengths`, into tiles."""
        owner, tile = _spread(-(-counts // self._prefill_tokens), np.arange(len(counts)))
        offset = tile * self._prefill_tokens
        left = counts[owner] - offset
        items = np.array([first_tokens[owner] + offset, rows[owner], np.minimum(left, self._prefill_tokens)]).T
        return items[np.argsort(left - lengths[owner], kind="stable")]

    def plan_singles(
        self, tokens: Ints, rows: Ints, lengths: Ints, prefixes: list[Prefix], *, beside_runs: bool = False
    ) -> SinglesPlan:
        """Split contexts so that the card is full however few tokens there are, and read each prefix once."""
        if sum((len(prefix.members) - 1) * prefix.length for prefix in prefixes) < LEAST_SAVING:
            prefixes = []
        skipped, shared_splits = np.zeros((2, len(tokens)), np.int32)
        tiles = [
            (m, p.length)
            for p in prefixes
            for m in np.array_split(p.members, -(-len(p.members) // self._shared_tokens))
        ]
        span = max(SHORTEST_SPLIT, -(-sum(length for _, length in tiles) // self._shared_wave))
        for members, length in tiles:
            skipped[members], shared_splits[members] = length, max(1, length // span)

        own = lengths - skipped
        if not (beside_runs or tiles) and self._deep_tile(len(tokens)):
            splits = self._splits(own, self._wave, SHORTEST_DEEP_SPLIT)
        else:
            splits = self._splits(own, self._wave * DECODE_PROGRAMS_PER_MULTIPROCESSOR, SHORTEST_SPLIT)
        slots = splits + shared_splits
        first_slots = slots.cumsum() - slots
        owner, split = _spread(splits, np.argsort(-own // splits, kind="stable"))
        decode = np.array([tokens, rows, splits, splits, skipped, first_slots, slots], np.int32).T[owner]
        decode[:, 2] = split
        if not tiles:
            return SinglesPlan(decode)

        shared, first_member = [], 0
        for members, length in tiles:
            count, steps = int(shared_splits[members[0]]), length // self.alignment
            cuts = [steps * part // count * self.alignment for part in range(count + 1)]
            shared += [(rows[members[0]], first_member, len(members), *cuts[n : n + 2], n) for n in range(count)]
            first_member += len(members)
        order = np.concatenate([members for members, _ in tiles])
        return SinglesPlan(decode, np.array(shared, np.int32), np.array([tokens[order], first_slots[order]]).T)

    def _splits(self, lengths: Ints, wanted_items: int, shortest: int) -> Ints:
        total, longest = int(lengths.sum()), int(lengths.max())
        fill_the_card = longest * 2 * self._wave <= total  # Whole contexts, evenly enough.
        if fill_the_card or longest <= LONGEST_UNSPLIT or not self._splits_contexts:
            return np.ones_like(lengths)
        span = max(shortest, -(-total // wanted_items))
        return np.minimum(np.maximum((lengths + span // 2) // span, 1), MOST_SPLITS)


def _spread(parts: Ints, order: NDArray[np.intp]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """For every part of every owner, taken in `order`: the owner, and the part's number within it."""
    ordered = parts[order]
    owner = order.repeat(ordered)
    return owner, np.arange(len(owner)) - (ordered.cumsum() - ordered).repeat(ordered)
