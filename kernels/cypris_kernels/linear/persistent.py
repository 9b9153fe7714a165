"""Matrix products for many tokens, on Hopper. A program stays, and takes one tile after another.

A tile has the same rows of both halves of the matrix, so that a gate meets its up projection before anything is stored.
The product itself only ties cuBLAS. It is used for that saved pass, and for its sums' fixed order.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from cypris_kernels import card
from cypris_kernels.card import await_inputs
from cypris_kernels.linear.tiles import PersistentTile

BAND = 16  # Blocks of tokens that are taken together, so that they share their weights in the L2 cache.


def persistent_linear(x: Tensor, weight: Tensor, bias: Tensor | None, gated: bool, tile: PersistentTile) -> Tensor:
    half_rows, inputs = weight.shape[0] // 2, weight.shape[1]
    out, programs = x.new_empty(len(x), half_rows if gated else 2 * half_rows), card.current().multiprocessors
    halves = [TensorDescriptor.from_tensor(half, [tile.tokens, tile.rows]) for half in out.split(half_rows, dim=1)]
    _persistent_linear[(programs,)](
        halves[0],
        None if gated else halves[1],
        TensorDescriptor.from_tensor(x, [tile.tokens, tile.inputs]),
        TensorDescriptor.from_tensor(weight.view(2, half_rows, inputs), [2, tile.rows, tile.inputs]),
        bias,
        triton.cdiv(len(x), tile.tokens),
        HALF_ROWS=half_rows,
        INPUTS=inputs,
        PROGRAMS=programs,
        BLOCK_M=tile.tokens,
        BLOCK_N=tile.rows,
        BLOCK_K=tile.inputs,
        BAND=BAND,
        num_warps=tile.warps,
        num_stages=tile.stages,
        **card.early_launch(),
    )
    return out


@triton.jit
def _blocks_of(tile: tl.tensor, token_blocks: tl.tensor, ROW_BLOCKS: tl.constexpr, BAND: tl.constexpr) -> tl.tuple:
    first, within = tile // (BAND * ROW_BLOCKS) * BAND, tile % (BAND * ROW_BLOCKS)
    height = tl.minimum(token_blocks - first, BAND)
    return first + within % height, within // height


@triton.jit(do_not_specialize=["token_blocks"])
def _persistent_linear(
    first_out: tl.tensor_descriptor,
    second_out: tl.tensor_descriptor,  # None if the first half gates the second.
    x: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    bias: tl.tensor,  # Or None.
    token_blocks: int,
    HALF_ROWS: tl.constexpr,
    INPUTS: tl.constexpr,
    PROGRAMS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BAND: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    ROW_BLOCKS: tl.constexpr = (HALF_ROWS + BLOCK_N - 1) // BLOCK_N
    await_inputs(EARLY)
    # The store counts tiles for itself: sharing the loop's counter would keep the next tile's loads behind it.
    stored = tl.program_id(0) - PROGRAMS
    for tile in tl.range(tl.program_id(0), token_blocks * ROW_BLOCKS, PROGRAMS, flatten=True):
        tokens, rows = _blocks_of(tile, token_blocks, ROW_BLOCKS, BAND)
        total = tl.zeros([BLOCK_M, 2 * BLOCK_N], tl.float32)
        for column in range(0, INPUTS, BLOCK_K):
            part = x.load([tokens * BLOCK_M, column])
            total = tl.dot(part, weight.load([0, rows * BLOCK_N, column]).reshape(2 * BLOCK_N, BLOCK_K).T, total)
        first, second = tl.split(tl.permute(tl.reshape(total, [BLOCK_M, 2, BLOCK_N]), (0, 2, 1)))
        stored += PROGRAMS
        own_tokens, own_rows = _blocks_of(stored, token_blocks, ROW_BLOCKS, BAND)
        corner = [own_tokens * BLOCK_M, own_rows * BLOCK_N]
        if bias is not None:
            shifts = bias + tl.minimum(corner[1] + tl.arange(0, BLOCK_N), HALF_ROWS - 1)[None, :]
            first += tl.load(shifts).to(tl.float32)
            second += tl.load(shifts + HALF_ROWS).to(tl.float32)
        if second_out is None:
            first_out.store(corner, (first * tl.sigmoid(first) * second).to(first_out.dtype))
        else:
            first_out.store(corner, first.to(first_out.dtype))
            second_out.store(corner, second.to(first_out.dtype))
