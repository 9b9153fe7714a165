"""A few tokens times any packed matrix, on any card. More go in blocks, each of which unpacks it again."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from cypris_kernels import card, invariance
from cypris_kernels.card import await_inputs
from cypris_kernels.linear.epilogue import arrivals_on, finish_split, own_tokens, weight_rows
from cypris_kernels.packed.decode import INVARIANT_TOKENS, decode
from cypris_kernels.packed.layout import Packed
from cypris_kernels.packed.parts import Parts, form_of, parts_of

MOST_TOKENS = 64  # With more, unpacking the matrix for cuBLAS costs less.
BLOCK_N, BLOCK_K = 64, 64
MOST_SPLITS = 4
PROGRAMS_PER_MULTIPROCESSOR = 3  # That hide one another's loads.


def matrix_linear(out: Tensor, x: Tensor, weight: Packed, bias: Tensor | None, gated: bool) -> None:
    tokens, blocks, columns = 16 if len(x) <= 16 else MOST_TOKENS, triton.cdiv(len(weight), BLOCK_N), x.shape[1]
    wanted = PROGRAMS_PER_MULTIPROCESSOR * card.current().multiprocessors // blocks
    splits = max(1, min(wanted, MOST_SPLITS, columns // BLOCK_K))
    if invariance.required():
        tokens, splits = INVARIANT_TOKENS, 1
    whole = out if out.is_contiguous() else out.new_empty(out.shape)
    _matrix[(blocks, splits, triton.cdiv(len(x), tokens))](
        whole,
        x,
        parts_of(weight),
        bias,
        x.new_empty(blocks if splits > 1 else 1, splits, tokens, BLOCK_N, dtype=torch.float32),
        arrivals_on(x.device),
        len(x),
        len(weight),
        columns,
        form_of(weight),
        gated,
        tokens,
        BLOCK_N,
        BLOCK_K,
        splits,
        not card.current().hopper,
        **card.early_launch(),
    )
    if whole is not out:
        out.copy_(whole)


@triton.jit(do_not_specialize=["tokens"])
def _matrix(
    out: tl.tensor,
    x: tl.tensor,
    parts: Parts,
    bias: tl.tensor,  # Or None.
    partials: tl.tensor,
    arrivals: tl.tensor,
    tokens: int,
    outputs: int,
    COLUMNS: tl.constexpr,
    FORM: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPLITS: tl.constexpr,
    WEIGHTS_FIRST: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Hopper would read a first operand from registers, which Triton overwrites before the instruction is done."""
    split, turns, rows = tl.program_id(1), tl.cdiv(COLUMNS, BLOCK_K), weight_rows(outputs, GATED, BLOCK_N)
    token, lanes = tl.arange(0, BLOCK_M)[:, None], tl.arange(0, BLOCK_K)[None, :]
    out, x, tokens = own_tokens(out, x, tokens, outputs // 2 if GATED else outputs, COLUMNS, BLOCK_M)
    await_inputs(EARLY)
    total = tl.zeros([BLOCK_N, BLOCK_M] if WEIGHTS_FIRST else [BLOCK_M, BLOCK_N], tl.float32)
    for turn in range(turns * split // SPLITS, turns * (split + 1) // SPLITS):
        columns = turn * BLOCK_K + lanes
        inputs = tl.load(x + token * COLUMNS + columns, (token < tokens) & (columns < COLUMNS), 0.0)
        weights = decode(parts, rows, turn * BLOCK_K, COLUMNS, FORM, BLOCK_K).to(inputs.dtype)
        if WEIGHTS_FIRST:
            total = tl.dot(weights, tl.trans(inputs), total, input_precision="ieee")
        else:
            total = tl.dot(inputs, tl.trans(weights), total, input_precision="ieee")
    result = tl.trans(total) if WEIGHTS_FIRST else total
    finish_split(out, result, bias, partials, arrivals, rows, tokens, outputs, GATED, SPLITS)
