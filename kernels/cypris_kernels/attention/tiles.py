"""Tile sizes of the attention kernels: measured ones, or else the first that fits the card's shared memory."""

from dataclasses import dataclass, replace

import triton

from cypris_kernels import card, invariance, tile_table

MOST_DEEP_WAVES = 2
MOST_LATENT_HEADS = 16  # In a program. Their sums, of 512 lanes each, take a good part of its registers.


@dataclass(frozen=True)
class Heads:
    """An attention layer's shape."""

    query: int
    kv: int
    size: int  # Of a value.
    element_bytes: int  # Of the queries and the result.
    cache_bytes: int
    rotary: int = 0  # As in `PagedKV`.

    @property
    def cached(self) -> tuple[int, int, int]:
        """A position's shape in the cache: keys and values, or latent lines alone; KV heads; lanes."""
        return 1 if self.rotary else 2, self.kv, self.size + self.rotary

    @property
    def groups(self) -> int:
        """A program takes one group of query heads: those of a KV head, or some of a latent's."""
        return -(-self.query // MOST_LATENT_HEADS) if self.rotary else self.kv

    @property
    def group(self) -> int:
        return -(-self.query // self.groups)

    @property
    def wave(self) -> int:
        """The work items that give each multiprocessor a program."""
        return max(1, card.current().multiprocessors // self.groups)

    @property
    def padded_size(self) -> int:
        return self.padded(self.size)

    def padded(self, lanes: int) -> int:
        """A product takes at least 16 lanes, and a float8 head is multiplied in two halves."""
        return max(32 if self.cache_bytes == 1 else 16, int(triton.next_power_of_2(lanes)))


@dataclass(frozen=True)
class Tile:
    rows: int  # Pairs of a token and a query head. All belong to one KV head, whose KV is thus read once.
    positions: int
    warps: int
    stages: int


_BY_PREFERENCE = {
    "prefill": (Tile(128, 64, 8, 2), Tile(64, 32, 4, 3), Tile(32, 32, 4, 2), Tile(16, 16, 4, 1)),
    "shared": (Tile(64, 64, 4, 3), Tile(64, 32, 4, 3), Tile(32, 32, 4, 2), Tile(16, 16, 4, 1)),
    "decode": (Tile(16, 64, 4, 3), Tile(16, 32, 4, 3), Tile(16, 32, 4, 2), Tile(16, 16, 4, 1)),
}
_LATENT_BY_PREFERENCE = {
    "prefill": (Tile(64, 64, 8, 2), Tile(32, 32, 8, 2), Tile(16, 16, 4, 1)),
    "shared": (Tile(64, 32, 8, 3), Tile(32, 32, 8, 2), Tile(16, 16, 4, 1)),
    "decode": (Tile(16, 32, 4, 3), Tile(16, 32, 4, 2), Tile(16, 16, 4, 1)),
}


def table_key(kernel: str, heads: Heads) -> str:
    kind = "latents" if heads.rotary else "heads"
    return f"{kernel} attention, {kind} of {heads.padded_size} x {heads.cache_bytes} bytes"


def attention_tile(kernel: str, heads: Heads) -> Tile:
    """The softmax is rescaled after each tile, so invariant kernels must agree on where tiles end."""
    tile = _fastest_tile(kernel, heads)
    if not invariance.required():
        return tile
    return replace(tile, positions=min(_fastest_tile(each, heads).positions for each in ("prefill", "decode")))


def deep_decode_tile(heads: Heads, singles: int) -> Tile | None:
    """For a step of only a few single tokens, where it has been measured: a tile whose stages fill a multiprocessor.

    Programs then run one after another, the longest first, and end together without being split. With more tokens, the
    gaps between them would cost more than that saves.
    """
    tile = _measured_tile("deep decode", heads) if singles <= MOST_DEEP_WAVES * heads.wave else None
    return tile if tile and tile.positions == attention_tile("decode", heads).positions else None


def _measured_tile(kernel: str, heads: Heads) -> Tile | None:
    measured = tile_table.measured(table_key(kernel, heads))
    return Tile(*measured) if measured and measured[0] >= heads.group else None


def _fastest_tile(kernel: str, heads: Heads) -> Tile:
    """A tile holds at least one token's whole group of query heads."""
    if measured := _measured_tile(kernel, heads):
        return measured
    group = triton.next_power_of_2(heads.group)
    for tile in _by_preference(kernel, heads):
        rows = max(tile.rows, group)
        if _cost(rows, tile, heads) <= card.current().shared_bytes:
            break
    return Tile(rows, tile.positions, tile.warps, tile.stages)


def _by_preference(kernel: str, heads: Heads) -> tuple[Tile, ...]:
    if not heads.rotary:
        return _BY_PREFERENCE[kernel]
    # Off Hopper the queries are multiplied from registers, which 64 rows of latents overflow.
    return tuple(tile for tile in _LATENT_BY_PREFERENCE[kernel] if tile.rows < 64 or card.current().hopper)


def _cost(rows: int, tile: Tile, heads: Heads) -> int:
    """In bytes of shared memory."""
    if heads.rotary:
        return _latent_cost(rows, tile, heads)
    fetched = 2 * tile.stages * tile.positions * heads.cache_bytes
    if heads.cache_bytes == 1:  # The queries, and one stage of keys and values, are there as float16.
        return (fetched + 2 * (rows + 2 * tile.positions)) * heads.padded_size
    # float32 has no matrix instruction, and large tiles of it run out of registers.
    return (fetched + rows * heads.element_bytes) * heads.padded_size * (heads.element_bytes // 2) ** 2


def _latent_cost(rows: int, tile: Tile, heads: Heads) -> int:
    """Only Hopper's products of 64 rows read a stage while the others are filled. float32 is as in `_cost`."""
    stages = tile.stages if rows >= 64 else max(1, tile.stages - 1)
    fetched = tile.positions * (stages + 2 if heads.cache_bytes == 1 else stages * heads.cache_bytes)
    lanes, element = heads.padded_size + heads.padded(heads.rotary), 2 if heads.cache_bytes == 1 else heads.cache_bytes
    return ((fetched + rows * element) * lanes + rows * tile.positions * element) * (element // 2) ** 2
