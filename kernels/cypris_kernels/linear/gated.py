"""The gate and up projections of many tokens, with the activation applied before anything is stored. Hopper only.

The product itself only ties cuBLAS. The gain is the pass over its result that `silu_gate` would make.
"""

import math

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from cypris_kernels import card
from cypris_kernels.card import await_inputs

BLOCK = 128  # Tokens of a tile, and its outputs.
BLOCK_K = 64
BAND = 16  # Blocks of tokens that are taken together, so that they share their weights in the L2 cache.
FEWEST_WAVES = 3
LEAST_OCCUPANCY = 0.9


def fills_the_card(tokens: int, weight: Tensor) -> bool:
    """There is one tile size. Where it leaves multiprocessors idle, cuBLAS has a better one."""
    if not card.current().hopper or weight.element_size() != 2 or weight.shape[0] % 16 or weight.shape[1] % 8:
        return False
    token_blocks, output_blocks = tokens / BLOCK, len(weight) / 2 / BLOCK
    waves = math.ceil(math.ceil(token_blocks) * math.ceil(output_blocks) / card.current().multiprocessors)
    occupancy = token_blocks * output_blocks / (waves * card.current().multiprocessors)
    return waves >= FEWEST_WAVES and occupancy >= LEAST_OCCUPANCY


def gated_linear_triton(x: Tensor, weight: Tensor) -> Tensor:
    outputs, inputs = weight.shape[0] // 2, weight.shape[1]
    out, programs = x.new_empty(len(x), outputs), card.current().multiprocessors
    _gated_linear[(programs,)](
        TensorDescriptor.from_tensor(out, [BLOCK, BLOCK]),
        TensorDescriptor.from_tensor(x, [BLOCK, BLOCK_K]),
        TensorDescriptor.from_tensor(weight.view(2, outputs, inputs), [2, BLOCK, BLOCK_K]),
        triton.cdiv(len(x), BLOCK),
        OUTPUT_BLOCKS=triton.cdiv(outputs, BLOCK),
        INPUTS=inputs,
        PROGRAMS=programs,
        BLOCK=BLOCK,
        BLOCK_K=BLOCK_K,
        BAND=BAND,
        num_warps=8,
        num_stages=4,
        **card.early_launch(),
    )
    return out


@triton.jit
def _blocks_of(tile: tl.tensor, token_blocks: tl.tensor, OUTPUT_BLOCKS: tl.constexpr, BAND: tl.constexpr) -> tl.tuple:
    first, within = tile // (BAND * OUTPUT_BLOCKS) * BAND, tile % (BAND * OUTPUT_BLOCKS)
    height = tl.minimum(token_blocks - first, BAND)
    return first + within % height, within // height


@triton.jit(do_not_specialize=["token_blocks"])
def _gated_linear(
    out: tl.tensor_descriptor,
    x: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    token_blocks: int,
    OUTPUT_BLOCKS: tl.constexpr,
    INPUTS: tl.constexpr,
    PROGRAMS: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BAND: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_inputs(EARLY)
    # The store counts tiles for itself: sharing the loop's counter would keep the next tile's loads behind it.
    stored = tl.program_id(0) - PROGRAMS
    for tile in tl.range(tl.program_id(0), token_blocks * OUTPUT_BLOCKS, PROGRAMS, flatten=True):
        tokens, outputs = _blocks_of(tile, token_blocks, OUTPUT_BLOCKS, BAND)
        total = tl.zeros([BLOCK, 2 * BLOCK], tl.float32)
        for first in range(0, INPUTS, BLOCK_K):
            part = x.load([tokens * BLOCK, first])
            total = tl.dot(part, weight.load([0, outputs * BLOCK, first]).reshape(2 * BLOCK, BLOCK_K).T, total)
        gate, up = tl.split(tl.permute(tl.reshape(total, [BLOCK, 2, BLOCK]), (0, 2, 1)))
        stored += PROGRAMS
        own_tokens, own_outputs = _blocks_of(stored, token_blocks, OUTPUT_BLOCKS, BAND)
        out.store([own_tokens * BLOCK, own_outputs * BLOCK], (gate * tl.sigmoid(gate) * up).to(out.dtype))
