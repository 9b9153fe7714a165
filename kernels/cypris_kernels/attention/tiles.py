"""Tile sizes of the attention kernels: the first candidate that fits the card's shared memory."""

from dataclasses import dataclass

import triton

from cypris_kernels import card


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


_PREFILL_HOPPER = (Tile(128, 64, 8, 3), Tile(64, 64, 4, 2), Tile(64, 32, 4, 2), Tile(32, 16, 4, 2))
_PREFILL = (Tile(128, 64, 8, 2), Tile(64, 32, 4, 2), Tile(32, 32, 4, 2), Tile(16, 16, 4, 1))
_DECODE = (Tile(16, 64, 4, 3), Tile(16, 32, 4, 3), Tile(16, 32, 4, 2), Tile(16, 16, 4, 1))


def prefill_tile(heads: Heads) -> Tile:
    return _first_fitting(_PREFILL_HOPPER if card.current().hopper else _PREFILL, heads)


def decode_tile(heads: Heads) -> Tile:
    return _first_fitting(_DECODE, heads)


def _first_fitting(candidates: tuple[Tile, ...], heads: Heads) -> Tile:
    for tile in candidates:
        rows = max(tile.rows, triton.next_power_of_2(heads.group))
        shared = (rows + 2 * tile.stages * tile.positions) * heads.padded_size * heads.element_bytes
        # float32 has no matrix instruction, and large tiles of it run out of registers.
        if shared * (heads.element_bytes // 2) ** 2 <= card.current().shared_bytes:
            break
    return Tile(rows, tile.positions, tile.warps, tile.stages)
