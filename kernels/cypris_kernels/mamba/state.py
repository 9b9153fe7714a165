"""Where a row's recurrent state lies, and which of a step's tokens carry it on."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from cypris_kernels import card, invariance

RUN_FIELDS = 3  # first token, row, tokens


@dataclass(frozen=True)
class PagedState:
    """A stretch of each row's state, which is one array of float32 for all layers.

    A page has a piece in each plane of the pool. The array fills the pieces of the row's first page, then those of its
    second, and so on, with no gaps.
    """

    pool: Tensor  # [planes, pages, words] float32
    page_table: Tensor  # [rows, pages per row] int32
    start: int

    def after(self, words: int) -> "PagedState":
        return replace(self, start=self.start + words)

    def read(self, rows: Tensor, positions: Tensor, *shape: int) -> Tensor:
        """[rows, *shape]: the state before the tokens at these positions."""
        lines, index = self._lines(rows, math.prod(shape))
        values = lines.index_select(0, index).view(len(rows), *shape)
        return values.index_fill_(0, (positions == 0).nonzero()[:, 0], 0)

    def write(self, rows: Tensor, values: Tensor) -> None:
        lines, index = self._lines(rows, values[0].numel())
        lines.index_copy_(0, index, values.reshape(len(index), -1))

    def _lines(self, rows: Tensor, size: int) -> tuple[Tensor, Tensor]:
        """The pool in lines that cross neither a piece nor the stretch's ends, and the rows' lines in turn."""
        planes, pages, words = self.pool.shape
        line = math.gcd(words, self.start, size)
        firsts = torch.arange(self.start, self.start + size, line, device=rows.device)
        pieces = firsts // words
        places = (pieces % planes * pages + self.page_table[rows[:, None], pieces // planes]) * words + firsts % words
        return self.pool.view(-1, line), (places // line).flatten()


@dataclass(frozen=True)
class Runs:
    """Each row's tokens in a step. Lists are int32, a run to a line, and are padded with zeros."""

    singles: Tensor
    longer: Tensor | None

    def rectangles(self) -> Iterator[tuple[Tensor, Tensor]]:
        """For the references: token indices as [tokens, rows], and the rows. Single tokens come together."""
        if len(singles := self.singles[self.singles[:, 2] > 0].long()):
            yield singles[None, :, 0], singles[:, 1]
        for first, row, count in [] if self.longer is None else self.longer[self.longer[:, 2] > 0].tolist():
            tokens = torch.arange(first, first + count, device=self.singles.device)
            yield tokens[:, None], tokens.new_tensor([row])


class Tile(NamedTuple):
    tokens: int
    channels: int
    warps: int
    programs: int  # For each block of channels. They take the runs in turn.


def launches(
    runs: Runs, state: PagedState, channels: int, single: Tile, longer: Tile
) -> Iterator[tuple[tuple[int, int], dict[str, Any]]]:
    """For each list of runs: the grid, and the arguments that the kernels share."""
    planes, pages, words = state.pool.shape
    shared = {"pool": state.pool, "pages": pages, "start": state.start, "PLANES": planes, "WORDS": words}
    shared |= {"page_table": state.page_table, "table_stride": state.page_table.stride(0), "CHANNELS": channels}
    if invariance.required():  # One compiled kernel then takes every token, and rounds each of a tile's alike.
        single, shared["enable_fp_fusion"] = longer._replace(programs=single.programs), False
    for items, tile in ((runs.longer, longer), (runs.singles, single)):
        if items is not None:
            own = {"runs": items, "most_runs": len(items), "BLOCK_T": tile.tokens, "BLOCK_C": tile.channels}
            grid = triton.cdiv(channels, tile.channels), min(len(items), tile.programs)
            yield grid, shared | own | {"num_warps": tile.warps} | card.early_launch()


UNSPECIALIZED = ["pages", "table_stride", "most_runs"]


@triton.jit
def read_run(runs: tl.tensor, index: tl.tensor, most_runs: tl.tensor) -> tl.tuple:
    """Its first token, its row and its tokens, of which it has none past the list's end."""
    run, listed = runs + 3 * index, index < most_runs
    return tl.load(run, listed, 0).to(tl.int64), tl.load(run + 1, listed, 0), tl.load(run + 2, listed, 0)


@triton.jit
def state_offsets(
    words: tl.tensor, mask: tl.tensor, table: tl.tensor, pages: tl.tensor, PLANES: tl.constexpr, WORDS: tl.constexpr
) -> tl.tensor:
    """Where these words of a row's state are in the pool."""
    piece = words // WORDS
    page = tl.load(table + piece // PLANES, mask, 0)
    return ((piece % PLANES).to(tl.int64) * pages + page) * WORDS + words % WORDS
