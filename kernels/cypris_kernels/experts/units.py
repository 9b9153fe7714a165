"""Rows of weights times lines of inputs, on any card, without a matrix instruction.

A thread takes a unit of columns (16 bytes, or a block of narrow codes) from each of its rows. Tensors have one axis,
row by row and then unit by unit, and a unit's words and inputs are tuples of them. Given more axes, releases of Triton
spread them over threads differently, and pass them through shared memory.

Packed weights are never formed: codes times inputs are summed, and scale and shift applied once to that sum. Nor is a
code converted. Masked where it lies, it is a subnormal float, and its input is scaled up to match.
"""

import triton
import triton.language as tl

from cypris_kernels.card import await_inputs
from cypris_kernels.experts.products import Operands
from cypris_kernels.packed.parts import Parts, apply_steps, load_affine, small_float

# Products come out too small by this. So inputs of up to 2 ** 37 cannot overflow, nor those from 2 ** -67 underflow.
SHRINK = tl.constexpr(2.0**-59)


@triton.jit
def row_products(
    operands: Operands,
    rows: tl.tensor,  # [any, sides]
    lines: tl.tensor,  # Of the inputs: one for each side, or one for all.
    PRODUCT: tl.constexpr,
    BLOCK_K: tl.constexpr,
    WAIT: tl.constexpr,
) -> tl.tensor:
    """In the shape of `rows`. Each turn's weights are fetched during the one before, and the first before the wait."""
    COLUMNS: tl.constexpr = PRODUCT.COLUMNS
    UNIT: tl.constexpr = min(8, COLUMNS & -COLUMNS) if PRODUCT.FORM is None else 16 if PRODUCT.FORM.BITS == 8 else 32
    UNITS: tl.constexpr = BLOCK_K // UNIT
    LAST: tl.constexpr = (COLUMNS - 1) // BLOCK_K * UNITS
    each_row, each_line = _repeat_each(rows, UNITS), _repeat_each(lines, UNITS)
    loaded = _load_weights(operands.matrix, each_row, _units(each_row, 0, UNITS, COLUMNS // UNIT), PRODUCT, UNIT)
    await_inputs(WAIT)
    total = tl.zeros(each_row.shape, tl.float32)
    for first in range(0, LAST, UNITS):
        units = _units(each_row, first + UNITS, UNITS, COLUMNS // UNIT)
        upcoming = _load_weights(operands.matrix, each_row, units, PRODUCT, UNIT)
        total += _multiply(loaded, operands, each_row, each_line, first, PRODUCT, UNIT, UNITS)
        loaded = upcoming
    last = _multiply(loaded, operands, each_row, each_line, LAST, PRODUCT, UNIT, UNITS)
    total += tl.where(LAST + tl.arange(0, total.shape[0]) % UNITS < COLUMNS // UNIT, last, 0.0)
    return tl.sum(total.reshape(rows.shape[0], rows.shape[1], UNITS), 2)


@triton.jit
def _units(like: tl.tensor, first: tl.tensor, UNITS: tl.constexpr, END: tl.constexpr) -> tl.tensor:
    """Past the end of a row, its last unit is read again."""
    return tl.minimum(first + tl.arange(0, like.shape[0]) % UNITS, END - 1)


@triton.jit
def _load_weights(
    matrix: tl.tensor, rows: tl.tensor, units: tl.tensor, PRODUCT: tl.constexpr, UNIT: tl.constexpr
) -> tl.tuple:
    """Plain weights; or both planes' words, and the affine parts of each span."""
    FORM: tl.constexpr = PRODUCT.FORM
    places = rows * (PRODUCT.COLUMNS // UNIT) + units
    if FORM is None:
        loaded = _load_runs(matrix, places, UNIT, "evict_first")
    else:
        SPAN: tl.constexpr = min(FORM.SPAN, UNIT)
        low = _load_runs(matrix.low, places, min(FORM.LOW_BITS, 4), "evict_first")
        high = _load_runs(matrix.high, places, FORM.HIGH_BITS, "evict_first") if FORM.HIGH_BITS else low
        first = load_affine(matrix, rows, units * (UNIT // SPAN), PRODUCT.COLUMNS // SPAN, FORM, SPAN)
        second = load_affine(matrix, rows, 2 * units + 1, PRODUCT.COLUMNS // SPAN, FORM, SPAN) if SPAN < UNIT else first
        loaded = low, high, (first, second)
    return loaded


@triton.jit
def _multiply(
    loaded: tl.tuple,
    operands: Operands,
    rows: tl.tensor,
    lines: tl.tensor,
    first: tl.tensor,
    PRODUCT: tl.constexpr,
    UNIT: tl.constexpr,
    UNITS: tl.constexpr,
) -> tl.tensor:
    RUN: tl.constexpr = min(UNIT, 8)
    places = lines * (PRODUCT.COLUMNS // UNIT) + _units(lines, first, UNITS, PRODUCT.COLUMNS // UNIT)
    inputs = _load_runs(operands.inputs, places * (UNIT // RUN), RUN, "")
    for run in tl.static_range(1, UNIT // RUN):
        inputs += _load_runs(operands.inputs, places * (UNIT // RUN) + run, RUN, "")
    if PRODUCT.FORM is None:
        total = loaded[0].to(tl.float32) * _for_each_row(inputs[0], rows)
        for column in tl.static_range(1, UNIT):
            total += loaded[column].to(tl.float32) * _for_each_row(inputs[column], rows)
    else:
        total = _multiply_codes(loaded, operands.matrix, rows, inputs, PRODUCT)
    return total


@triton.jit
def _multiply_codes(
    loaded: tl.tuple, parts: Parts, rows: tl.tensor, inputs: tl.tuple, PRODUCT: tl.constexpr
) -> tl.tensor:
    FORM: tl.constexpr = PRODUCT.FORM
    SPAN: tl.constexpr = min(FORM.SPAN, len(inputs))
    low, high, affines = loaded
    total = -0.0  # Unlike 0, adding it is no instruction.
    for span in tl.static_range(len(inputs) // SPAN):
        products, sums = -0.0, -0.0
        for column in tl.static_range(span * SPAN, (span + 1) * SPAN):
            x = _for_each_row(inputs[column], rows)
            products, sums = products + _shrunk_product(low, high, parts, rows, x, column, PRODUCT), sums + x
        scale, shift = apply_steps(affines[span], FORM, tl.float32)
        products *= 1 / SHRINK
        if FORM.BITS == 8 and not FORM.FLOAT8:
            products -= 128 * sums
        elif FORM.MIDDLE:
            products -= FORM.MIDDLE * sums
        if FORM.SHIFT == "zeros":
            products -= shift * sums
        total += products * scale + shift * sums if FORM.SHIFT == "offsets" else products * scale
    return total


@triton.jit
def _shrunk_product(
    low: tl.tuple,
    high: tl.tuple,
    parts: Parts,
    rows: tl.tensor,
    x: tl.tensor,
    COLUMN: tl.constexpr,
    PRODUCT: tl.constexpr,
) -> tl.tensor:
    FORM: tl.constexpr = PRODUCT.FORM
    BIT: tl.constexpr = COLUMN % 2 * 8 if FORM.BITS == 8 else COLUMN // 8 % 2 * 8 + COLUMN // 16 * 4
    if FORM.BITS == 8:  # With its sign flipped, an int8 is 128 more.
        word = (low[COLUMN // 4] if FORM.FLOAT8 else low[COLUMN // 4] ^ -0x7F7F7F80) >> COLUMN // 2 % 2 * 16
    else:
        word = _half_word(low, COLUMN)
    if FORM.FLOAT8:
        product = small_float(word << 24 - BIT, 4, 3) * (x * (2.0**120 * SHRINK))
    elif FORM.FLOAT4 != 0:
        product = small_float(word << 28 - BIT, 2, 1) * (x * (2.0**126 * SHRINK * FORM.FLOAT4))
    elif parts.tables is not None:
        entries = parts.tables + (rows * 16 if FORM.ROW_TABLES else 0) + (word >> BIT & 15)
        product = tl.load(entries).to(tl.float32) * (x * SHRINK)
    else:
        code = word & 2**FORM.LOW_BITS - 1 << BIT
        if FORM.HIGH_BITS:
            code |= _half_word(high, COLUMN) << FORM.LOW_BITS & 2**FORM.HIGH_BITS - 1 << FORM.LOW_BITS + BIT
        product = code.to(tl.float32, bitcast=True) * (x * (2.0 ** (149 - BIT) * SHRINK))
    return product


@triton.jit
def _half_word(plane: tl.tuple, COLUMN: tl.constexpr) -> tl.tensor:
    """The 16 bits that hold a column's part of a plane, which then starts at one of their nibbles: see `planes`."""
    BITS: tl.constexpr = len(plane)
    PLACE: tl.constexpr = COLUMN % 8 // 2 * BITS
    return plane[PLACE // 4] >> COLUMN % 2 * 16 + PLACE % 4


@triton.jit
def _load_runs(start: tl.tensor, places: tl.tensor, LENGTH: tl.constexpr, EVICTION: tl.constexpr) -> tl.tuple:
    """LENGTH tensors: the first element of each run, the second, and so on."""
    return _unstack(tl.load(start + (places * LENGTH)[:, None] + tl.arange(0, LENGTH), eviction_policy=EVICTION))


@triton.jit
def _unstack(runs: tl.tensor) -> tl.tuple:
    if runs.shape[1] == 1:
        result = (runs.reshape(runs.shape[0]),)
    else:
        first, second = tl.split(runs.reshape(runs.shape[0], 2, runs.shape[1] // 2).permute(0, 2, 1))
        result = _unstack(first) + _unstack(second)
    return result


@triton.jit
def _repeat_each(values: tl.tensor, TIMES: tl.constexpr) -> tl.tensor:
    return values.reshape(values.numel, 1).broadcast_to(values.numel, TIMES).reshape(values.numel * TIMES)


@triton.jit
def _for_each_row(inputs: tl.tensor, rows: tl.tensor) -> tl.tensor:
    return inputs.to(tl.float32)[None, :].broadcast_to(rows.numel // inputs.numel, inputs.numel).reshape(rows.numel)
