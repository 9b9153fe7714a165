"""One token times a packed matrix, on NVIDIA cards. It uses no matrix instruction and no shared memory in its loop.

A thread takes a unit of columns (a block, or 16 bytes of 8-bit codes) from each of several rows. It sums plain codes
times inputs, and applies scale and shift once to that sum. The rows come from both halves of the matrix, so that a
gate meets its up projection in one thread. Tensors are [half, row, unit, word].
"""

import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from cypris_kernels import card
from cypris_kernels.packed.layout import Packed
from cypris_kernels.packed.parts import Parts, apply_steps, form_of, load_affine, parts_of
from cypris_kernels.packed.ptx import (
    along,
    await_inputs,
    byte_factor,
    byte_pair,
    indices,
    mask_into,
    pick_bytes,
    widen_pair,
)
from cypris_kernels.packed.tiles import VectorTile


def vector_linear(out: Tensor, x: Tensor, weight: Packed, bias: Tensor | None, gated: bool, tile: VectorTile) -> None:
    _vector[(triton.cdiv(len(weight), 2 * tile.rows),)](
        out,
        x,
        parts_of(weight),
        bias,
        len(weight),
        weight.layout.columns,
        form_of(weight),
        gated,
        tile.rows,
        num_warps=tile.warps,
        maxnreg=tile.registers or None,
        **card.early_launch(),
    )


@gluon.jit(do_not_specialize=["outputs"])
def _vector(
    out: gl.tensor,
    x: gl.tensor,
    parts: Parts,
    bias: gl.tensor,  # Or None.
    outputs: int,
    COLUMNS: gl.constexpr,
    FORM: gl.constexpr,
    GATED: gl.constexpr,
    ROWS: gl.constexpr,
    EARLY: gl.constexpr,
) -> None:
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1, 1, 4], [1, 1, 32, 1], [1, 1, gl.num_warps(), 1], [3, 2, 1, 0])
    UNITS: gl.constexpr = COLUMNS // (16 if FORM.BITS == 8 else 32)
    THREADS: gl.constexpr = 32 * gl.num_warps()
    rows, lanes = gl.minimum(_rows(outputs, ROWS, LAYOUT), outputs - 1), indices(THREADS, LAYOUT, 4, 2)
    # The first weights are on their way while the kernel before still runs.
    weights = _load_units(parts, rows, lanes, UNITS, COLUMNS, FORM)
    await_inputs(EARLY)
    total = gl.zeros([2, ROWS, THREADS, 1], gl.float32, LAYOUT)
    for first in range(0, UNITS - THREADS, THREADS):
        upcoming = _load_units(parts, rows, first + THREADS + lanes, UNITS, COLUMNS, FORM)
        total += _multiply_units(parts, weights, rows, x, first + lanes, UNITS, FORM)
        weights = upcoming
    total += _multiply_units(parts, weights, rows, x, (UNITS - 1) // THREADS * THREADS + lanes, UNITS, FORM)
    _finish(out, total, bias, outputs, GATED)


@gluon.jit
def _rows(outputs: gl.tensor, ROWS: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """This program's. Those past the end of their half are `outputs`."""
    own, half_rows = gl.program_id(0) * ROWS + indices(ROWS, LAYOUT, 4, 1), (outputs + 1) // 2
    return gl.where(own < half_rows, own + half_rows * indices(2, LAYOUT, 4, 0), outputs)


@gluon.jit
def _finish(out: gl.tensor, total: gl.tensor, bias: gl.tensor, outputs: gl.tensor, GATED: gl.constexpr) -> None:
    # Each row's sum goes to a few threads. Left where it is, every thread would reduce and activate all rows.
    ROWS_PER_WARP: gl.constexpr = max(1, total.shape[1] // gl.num_warps())
    LAYOUT: gl.constexpr = gl.BlockedLayout(
        [1, 1, 4, 1], [2, ROWS_PER_WARP, 16 // ROWS_PER_WARP, 1], [1, gl.num_warps(), 1, 1], [3, 2, 1, 0]
    )
    result, rows = gl.sum(gl.convert_layout(total, LAYOUT), 2, keep_dims=True), _rows(outputs, total.shape[1], LAYOUT)
    wanted = rows < outputs
    if bias is not None:
        result += gl.load(bias + rows, wanted).to(gl.float32)
    if GATED:
        is_gate = along(result, 0) == 0
        up = gl.sum(gl.where(is_gate, 0.0, result), 0, keep_dims=True)
        result, wanted = result / (1 + gl.exp(-result)) * up, wanted & is_gate
    gl.store(out + rows, result, wanted)


@gluon.jit
def _load_units(
    parts: Parts, rows: gl.tensor, units: gl.tensor, UNITS: gl.constexpr, COLUMNS: gl.constexpr, FORM: gl.constexpr
) -> gl.tuple:
    """Both planes, and the affine parts of each unit's spans. Past the end, the last unit is read again."""
    if UNITS % units.numel:
        units = gl.minimum(units, UNITS - 1)
    places = rows.to(gl.int64) * UNITS + units
    low = _load_words(parts.low, places, min(FORM.LOW_BITS, 4))
    high = _load_words(parts.high, places, FORM.HIGH_BITS) if FORM.HIGH_BITS else 0
    if FORM.BITS < 8 and FORM.SPAN == 16:
        spans = 2 * units + along(units, 3, 2)
        affine = load_affine(parts, rows, spans, 2 * UNITS, FORM, 16)
    else:
        affine = load_affine(parts, rows, units, UNITS, FORM, COLUMNS // UNITS)
    return low, high, affine


@gluon.jit
def _load_words(plane: gl.tensor, places: gl.tensor, WORDS: gl.constexpr) -> gl.tensor:
    return gl.load(plane + places * WORDS + along(places, 3, WORDS), eviction_policy="evict_first")


@gluon.jit
def _nibbles(words: gl.tensor) -> gl.tensor:
    """A plane's words for a block, as four words with a code in each nibble."""
    BITS: gl.constexpr = words.shape[3]
    if BITS == 4:
        return words
    else:  # noqa: RET505 (both branches would be compiled)
        spread = gl.join(words, words >> BITS)
        if BITS == 1:
            spread = gl.join(spread, spread >> 2).permute(0, 1, 2, 3, 5, 4)
        spread = spread.reshape(2, words.shape[1], words.shape[2], 4) & 0x11111111 * (2**BITS - 1)
        return gl.convert_layout(spread, words.type.layout, assert_trivial=True)


@gluon.jit
def _multiply_units(
    parts: Parts,
    weights: gl.tuple,
    rows: gl.tensor,
    x: gl.tensor,
    units: gl.tensor,
    UNITS: gl.constexpr,
    FORM: gl.constexpr,
) -> gl.tensor:
    low, high, affine = weights
    scale, shift = apply_steps(affine, FORM, gl.float32)
    if FORM.BITS == 8:
        products, sums = _byte_products(low, _load_inputs(x, units, UNITS, 0, 8), FORM.FLOAT8, x.dtype.element_ty)
    else:
        low = _nibbles(low)
        if FORM.BITS == 3:
            low |= _nibbles(high) << 2
        first, second = low & 0x0F0F0F0F, low >> 4 & 0x0F0F0F0F
        if FORM.BITS > 4:
            first, second = (
                mask_into(_nibbles(high) << 4, 0x70707070, first),
                mask_into(_nibbles(high), 0x70707070, second),
            )
        table = rows * 16 if FORM.ROW_TABLES else 0
        products, sums = _code_products(first, parts, table, x, units, UNITS, 0)
        other_products, other_sums = _code_products(second, parts, table, x, units, UNITS, 8)
        if FORM.SPAN == 16:
            later = along(low, 3, 2) == 1
            products, sums = gl.where(later, other_products, products), gl.where(later, other_sums, sums)
        else:
            products, sums = products + other_products, sums + other_sums
        if parts.tables is None:
            products -= (128 + FORM.MIDDLE) * sums
    if FORM.SHIFT == "zeros":
        products -= shift * sums
    return gl.sum(products * scale + shift * sums if FORM.SHIFT == "offsets" else products * scale, 3, keep_dims=True)


@gluon.jit
def _load_inputs(
    x: gl.tensor, units: gl.tensor, UNITS: gl.constexpr, FIRST: gl.constexpr, STRIDE: gl.constexpr
) -> gl.tensor:
    """Eight pairs of each unit's STRIDE."""
    places = units * STRIDE + FIRST + along(units, 3, 8)
    return gl.load(x.to(gl.pointer_type(gl.int32)) + places, units < UNITS, 0)


@gluon.jit
def _code_products(
    codes: gl.tensor,
    parts: Parts,
    table: gl.tensor,
    x: gl.tensor,
    units: gl.tensor,
    UNITS: gl.constexpr,
    FIRST: gl.constexpr,
) -> gl.tuple:
    """For 16 columns with a code to a byte: the sum of (128 + code) times input, and the sum of inputs."""
    inputs = _load_inputs(x, units, UNITS, FIRST, 16).reshape(1, 1, units.shape[2], 2, 4).permute(0, 1, 2, 4, 3).split()
    # 128.0, hidden from the assembler: an instruction takes one constant, and it would load the other for each code.
    base = 0x43000000 + (gl.num_programs(1) - 1)
    products, sums = -0.0, -0.0
    for j in gl.static_range(2):
        pair = widen_pair(gl.convert_layout(inputs[j], codes.type.layout, True), x.dtype.element_ty)
        for h in gl.static_range(2):
            if parts.tables is not None:
                values = gl.load(parts.tables + table + (codes >> 8 * (2 * h + j) & 15)).to(gl.float32)
            else:  # In the third byte of 128.0, a code adds itself.
                values = pick_bytes(codes, base, 0x7044 + 0x100 * (2 * h + j)).to(gl.float32, bitcast=True)
            products, sums = products + values * pair[h], sums + pair[h]
    return gl.sum(products, 3, keep_dims=True), gl.sum(sums, 3, keep_dims=True)


@gluon.jit
def _byte_products(words: gl.tensor, inputs: gl.tensor, FLOAT8: gl.constexpr, DTYPE: gl.constexpr) -> gl.tuple:
    """For 16 codes of 8 bits: the sum of code times input, and the sum of inputs."""
    halves = inputs.reshape(1, 1, words.shape[2], 4, 2).split()
    products, sums = -0.0, -0.0
    for half in gl.static_range(2):
        values = widen_pair(byte_pair(words, half, FLOAT8, gl.float16), gl.float16)
        pair = widen_pair(gl.convert_layout(halves[half], words.type.layout, True), DTYPE)
        for h in gl.static_range(2):
            products, sums = products + values[h] * pair[h], sums + pair[h]
    return gl.sum(products, 3, keep_dims=True) * byte_factor(FLOAT8, gl.float16), gl.sum(sums, 3, keep_dims=True)
