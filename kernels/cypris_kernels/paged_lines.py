"""Keeps a line of numbers for each position in the KV pages, in the room of some layers.

`store` is [pieces, pages, page size, width], and contiguous. A line is cut into pieces of that width.
"""

import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from cypris_kernels.paged import Tokens

BLOCK = 1024


def write_lines(lines: Tensor, store: Tensor, page_table: Tensor, tokens: Tokens) -> None:
    (move_lines_triton if lines.is_cuda else move_lines_reference)(lines, store, page_table, tokens, True)


def read_lines(lines: Tensor, store: Tensor, page_table: Tensor, tokens: Tokens) -> None:
    (move_lines_triton if lines.is_cuda else move_lines_reference)(lines, store, page_table, tokens, False)


def move_lines_reference(lines: Tensor, store: Tensor, page_table: Tensor, tokens: Tokens, writes: bool) -> None:
    pieces, _, page_size, width = store.shape
    pages, offsets = page_table[tokens.rows, tokens.positions // page_size], tokens.positions % page_size
    if writes:
        store[:, pages, offsets] = (
            pad(lines, (0, pieces * width - lines.shape[1])).view(-1, pieces, width).transpose(0, 1)
        )
    else:
        lines.copy_(store[:, pages, offsets].transpose(0, 1).flatten(1)[:, : lines.shape[1]])


def move_lines_triton(lines: Tensor, store: Tensor, page_table: Tensor, tokens: Tokens, writes: bool) -> None:
    """lines is [tokens, length], and contiguous."""
    (count, length), (_, pages, page_size, width) = lines.shape, store.shape
    places = page_table, page_table.stride(0), tokens.rows, tokens.positions
    _move_lines[(count, triton.cdiv(length, BLOCK))](
        lines, store, pages, *places, length, page_size, width, writes, BLOCK
    )


@triton.jit(do_not_specialize=["pages", "page_table", "table_stride"])
def _move_lines(
    lines: tl.tensor,
    store: tl.tensor,
    pages: int,
    page_table: tl.tensor,
    table_stride: int,
    rows: tl.tensor,
    positions: tl.tensor,
    LENGTH: tl.constexpr,
    PAGE: tl.constexpr,
    WIDTH: tl.constexpr,
    WRITES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, lanes = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    row, position = tl.load(rows + token), tl.load(positions + token)
    page = tl.load(page_table + row * table_stride + position // PAGE)
    kept = store + (((lanes // WIDTH).to(tl.int64) * pages + page) * PAGE + position % PAGE) * WIDTH + lanes % WIDTH
    own, inside = lines + token * LENGTH + lanes, lanes < LENGTH
    if WRITES:
        tl.store(kept, tl.load(own, inside), inside)
    else:
        tl.store(own, tl.load(kept, inside), inside)
