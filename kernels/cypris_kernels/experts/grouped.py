"""The experts' products for many tokens. Pairs are sorted into tiles, each of one expert, and results stay by pair."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from cypris_kernels import card
from cypris_kernels.card import await_inputs
from cypris_kernels.experts.products import Operands, Product, activate, add_bias, small_float
from cypris_kernels.experts.routing import Choice
from cypris_kernels.experts.tiles import Tile
from cypris_kernels.linear.epilogue import arrivals_on
from cypris_kernels.packed.decode import apply_affine, decode, load_codes

SORTED_AT_ONCE = 1024  # Tokens.
BAND = 8  # Tiles that are taken together, so that those of one expert share its weights in the L2 cache.
SUMMED_AT_ONCE = 1024


class Groups(NamedTuple):
    """All are int32. The order of the experts' runs of tiles varies, and nothing else does."""

    members: Tensor  # [experts, tokens]: each expert's pairs, in order. The rest of its line is undefined.
    tiles: Tensor  # [most, 3]: an expert, where the tile starts in `members`, and how many pairs are left from there.
    used: Tensor  # [1]: of `tiles`.


def sort_into_tiles(chosen: Tensor, count: int, height: int) -> Groups:
    (tokens, each), pairs = chosen.shape, chosen.numel()
    most = min(pairs, (pairs + count * (height - 1)) // height, count * triton.cdiv(tokens, height))
    groups = Groups(
        chosen.new_empty(count, tokens), chosen.new_empty(BAND * triton.cdiv(most, BAND), 3), chosen.new_empty(1)
    )
    _sort[(count,)](
        groups,
        arrivals_on(chosen.device),
        chosen,
        tokens,
        height,
        each,
        triton.next_power_of_2(each),
        SORTED_AT_ONCE,
        num_warps=8,
        **card.early_launch(),
    )
    return groups


@triton.jit(do_not_specialize=["tokens", "height"])
def _sort(
    groups: Groups,
    arrivals: tl.tensor,
    chosen: tl.tensor,
    tokens: int,
    height: int,
    CHOSEN: tl.constexpr,
    RANKS: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_inputs(EARLY)
    expert, experts, ranks, found = tl.program_id(0), tl.num_programs(0), tl.arange(0, RANKS)[None, :], 0
    for first in range(0, tokens, BLOCK):
        token = first + tl.arange(0, BLOCK)[:, None]
        pairs = token * CHOSEN + ranks
        own = tl.load(chosen + pairs, (token < tokens) & (ranks < CHOSEN), -1) == expert
        pair = tl.max(tl.where(own, pairs, -1), 1)
        present = (pair >= 0).to(tl.int32)
        tl.store(groups.members + expert * tokens + found + tl.cumsum(present, 0) - 1, pair, pair >= 0)
        found += tl.sum(present)

    # One counter holds both the tiles that are taken, times `experts`, and the programs that have taken theirs.
    needed = tl.cdiv(found, height)
    before = tl.atomic_add(arrivals, needed * experts + 1, sem="relaxed")
    if before % experts == experts - 1:
        tl.store(arrivals, 0)
        tl.store(groups.used, before // experts + needed)
    for index in range(needed):
        tile = groups.tiles + 3 * (before // experts + index)
        tl.store(tile, expert)
        tl.store(tile + 1, expert * tokens + index * height)
        tl.store(tile + 2, found - index * height)


def multiply_groups(out: Tensor, operands: Operands, product: Product, groups: Groups, tile: Tile) -> None:
    _multiply_groups[(BAND, triton.cdiv(product.OUTPUTS, tile.rows), len(groups.tiles) // BAND)](
        out,
        operands,
        groups,
        product,
        tile.tokens,
        tile.tail,
        tile.rows,
        tile.columns,
        num_warps=tile.warps,
        num_stages=tile.stages,
        **card.early_launch(),
    )


@triton.jit
def _multiply_groups(
    out: tl.tensor,
    operands: Operands,
    groups: Groups,
    PRODUCT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    TAIL: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_inputs(EARLY)
    index = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)
    tile = groups.tiles + 3 * index
    expert, members, left = tl.load(tile), groups.members + tl.load(tile + 1), tl.load(tile + 2)
    if index < tl.load(groups.used):
        if TAIL > 0 and left <= TAIL:
            _multiply_tile(out, operands, expert, members, left, PRODUCT, TAIL, BLOCK_N, BLOCK_K)
        else:
            _multiply_tile(out, operands, expert, members, left, PRODUCT, BLOCK_M, BLOCK_N, BLOCK_K)


@triton.jit
def _multiply_tile(
    out: tl.tensor,
    operands: Operands,
    expert: tl.tensor,
    members: tl.tensor,
    left: tl.tensor,
    PRODUCT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    OUTPUTS: tl.constexpr = PRODUCT.OUTPUTS
    places, outputs = tl.arange(0, BLOCK_M)[:, None], tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    pairs = tl.load(members + places, places < left, 0)
    lines = operands.inputs + (pairs // PRODUCT.FAN).to(tl.int64) * PRODUCT.COLUMNS
    rows = expert.to(tl.int64) * OUTPUTS * (1 + PRODUCT.GATED) + tl.minimum(outputs, OUTPUTS - 1)
    total = tl.zeros([BLOCK_N, BLOCK_M] if PRODUCT.FORM is None else [BLOCK_M, BLOCK_N], tl.float32)
    up = total
    matrix: tl.tensor = operands.matrix
    # Triton would fetch even a table's entries ahead, into more shared memory than there is.
    LOOKS_UP: tl.constexpr = PRODUCT.FORM is not None and PRODUCT.FLOAT4 == 0 and matrix.tables is not None
    for first in tl.range(0, PRODUCT.COLUMNS, BLOCK_K, num_stages=1 if LOOKS_UP else None):
        columns = first + tl.arange(0, BLOCK_K)[None, :]
        x = tl.load(lines + columns, (places < left) & (columns < PRODUCT.COLUMNS), 0.0)
        total = _add_product(total, matrix, rows, first, x, PRODUCT, BLOCK_K)
        if PRODUCT.GATED:
            up = _add_product(up, matrix, rows + OUTPUTS, first, x, PRODUCT, BLOCK_K)
    if PRODUCT.FORM is None:
        total, up = tl.trans(total), tl.trans(up)

    targets, wanted = pairs.to(tl.int64) * OUTPUTS + outputs[None, :], (places < left) & (outputs < OUTPUTS)[None, :]
    total = add_bias(total, operands, rows[None, :])
    if PRODUCT.GATED:
        total = activate(total, add_bias(up, operands, rows[None, :] + OUTPUTS), PRODUCT)
    elif operands.gates is not None:
        total = activate(tl.load(operands.gates + targets, wanted, 0.0), total, PRODUCT)
    tl.store(out + targets, total, wanted)


@triton.jit
def _add_product(
    total: tl.tensor,
    matrix: tl.tensor,
    rows: tl.tensor,
    first: tl.tensor,
    x: tl.tensor,
    PRODUCT: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Plain weights are the first operand, with which Hopper's matrix instruction takes as few as 16 pairs.

    Packed ones must not be: it would read them from registers, which Triton overwrites before the instruction is done.
    """
    COLUMNS: tl.constexpr = PRODUCT.COLUMNS
    FORM: tl.constexpr = PRODUCT.FORM
    if FORM is None:
        columns = first + tl.arange(0, BLOCK_K)[None, :]
        weights = tl.load(matrix + rows[:, None] * COLUMNS + columns, columns < COLUMNS, 0.0)
        total = tl.dot(weights, tl.trans(x), total, input_precision="ieee")
    else:
        if PRODUCT.FLOAT4 != 0:
            codes = load_codes(matrix, rows, first, COLUMNS, FORM, BLOCK_K)
            values = small_float(codes << 28, 2, 1) * (2.0**126 * PRODUCT.FLOAT4)
            weights = apply_affine(values, matrix, rows, first, COLUMNS, FORM, BLOCK_K)
        else:
            weights = decode(matrix, rows, first, COLUMNS, FORM, BLOCK_K)
        total = tl.dot(x, tl.trans(weights.to(x.dtype)), total, input_precision="ieee")
    return total


def sum_pairs(results: Tensor, choice: Choice, addend: Tensor | None, *, repeats: bool) -> Tensor:
    """If a token `repeats` an expert, only its last pair with that one was sorted into a tile, and has a result."""
    (tokens, each), hidden = choice.weights.shape, results.shape[1]
    out = results.new_empty(tokens, hidden)
    _sum_pairs[(tokens, triton.cdiv(hidden, SUMMED_AT_ONCE))](
        out, results, choice, addend, repeats, each, hidden, SUMMED_AT_ONCE, **card.early_launch()
    )
    return out


@triton.jit
def _sum_pairs(
    out: tl.tensor,
    results: tl.tensor,
    choice: Choice,
    addend: tl.tensor,  # Or None.
    REPEATS: tl.constexpr,
    CHOSEN: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_inputs(EARLY)
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, total = columns < HIDDEN, tl.zeros([BLOCK], tl.float32)
    for rank in tl.static_range(CHOSEN):
        pair = token * CHOSEN + rank
        last = pair
        for later in tl.static_range(1, CHOSEN - rank if REPEATS else 1):
            is_same = tl.load(choice.experts + pair + later) == tl.load(choice.experts + pair)
            last = tl.where(is_same, pair + later, last)
        total += tl.load(choice.weights + pair) * tl.load(results + last * HIDDEN + columns, inside).to(tl.float32)
    if addend is not None:
        total += tl.load(addend + token * HIDDEN + columns, inside).to(tl.float32)
    tl.store(out + token * HIDDEN + columns, total, inside)
