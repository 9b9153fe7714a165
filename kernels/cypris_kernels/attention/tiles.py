"""Tile sizes of the attention kernels: measured ones, or else the first that fits the card's shared memory."""

from dataclasses import dataclass

import triton

from cypris_kernels import card, tile_table


@dataclass(frozen=True)
class Heads:
    """An attention layer's shape."""

    query: int
    kv: int
    size: int
    element_bytes: int

    @property
    def group(self) -> int:
        return self.query // self.kv

    @property
    def padded_size(self) -> int:
        return max(16, int(triton.next_power_of_2(self.size)))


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


def table_key(kernel: str, heads: Heads) -> str:
    return f"{kernel} attention, heads of {heads.padded_size} x {heads.element_bytes} bytes"


def attention_tile(kernel: str, heads: Heads) -> Tile:
    """A tile holds at least one token's whole group of query heads."""
    group = triton.next_power_of_2(heads.group)
    if (measured := tile_table.measured(table_key(kernel, heads))) and measured[0] >= group:
        return Tile(*measured)
    for tile in _BY_PREFERENCE[kernel]:
        rows = max(tile.rows, group)
        shared = (rows + 2 * tile.stages * tile.positions) * heads.padded_size * heads.element_bytes
        # float32 has no matrix instruction, and large tiles of it run out of registers.
        if shared * (heads.element_bytes // 2) ** 2 <= card.current().shared_bytes:
            break
    return Tile(rows, tile.positions, tile.warps, tile.stages)
