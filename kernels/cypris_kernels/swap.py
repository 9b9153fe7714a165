"""Moves KV pages between the cache and a swap space in host memory."""

import triton
import triton.language as tl
from torch import Tensor

BLOCK = 4096


def swap_pages(cache: Tensor, space: Tensor, swaps: Tensor) -> None:
    """cache is [pieces, pages, words] and space [slots, pieces, words], both int32.

    A line of `swaps` has a page, the slot that it is written to, and the slot that it is then read from. Slots count
    from 1, and 0 is none. Lines apply in no order.
    """
    (swap_pages_triton if cache.is_cuda and space.is_pinned() else swap_pages_reference)(cache, space, swaps)


def swap_pages_reference(cache: Tensor, space: Tensor, swaps: Tensor) -> None:
    for page, written, read in swaps.tolist():
        if written:
            space[written - 1].copy_(cache[:, page])
        if read:
            cache[:, page].copy_(space[read - 1])


def swap_pages_triton(cache: Tensor, space: Tensor, swaps: Tensor) -> None:
    """The card reaches into pinned memory itself: one launch, no staging, and both directions of the bus at once."""
    pieces, pages, words = cache.shape
    _swap[(len(swaps) * pieces,)](cache, space, swaps, pages, pieces, words, BLOCK, num_warps=8)


@triton.jit(do_not_specialize=["pages"])
def _swap(
    cache: tl.tensor,
    space: tl.tensor,
    swaps: tl.tensor,
    pages: int,
    PIECES: tl.constexpr,
    WORDS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    line, piece = swaps + 3 * (tl.program_id(0) // PIECES), (tl.program_id(0) % PIECES).to(tl.int64)
    page, written, read = tl.load(line), tl.load(line + 1).to(tl.int64), tl.load(line + 2).to(tl.int64)
    own = cache + (piece * pages + page) * WORDS
    target, source = space + ((written - 1) * PIECES + piece) * WORDS, space + ((read - 1) * PIECES + piece) * WORDS
    for first in range(0, WORDS, BLOCK):
        words = first + tl.arange(0, BLOCK)
        leaving, arriving = (words < WORDS) & (written > 0), (words < WORDS) & (read > 0)
        old, new = tl.load(own + words, leaving), tl.load(source + words, arriving)
        tl.store(target + words, old, leaving)
        tl.store(own + words, new, arriving)
