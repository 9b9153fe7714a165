"""Unpacks a tile in shared memory straight into the registers that Hopper's matrix instruction reads.

Tensors are [half, row, ...]: a tile has the same rows of both halves of the matrix. Four threads share a row.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from cypris_kernels.packed.parts import apply_steps
from cypris_kernels.packed.ptx import (
    byte_factor,
    byte_pair,
    float4_factors,
    float4_pair,
    for_pairs,
    indices,
    integer_base,
    integer_base_pair,
    mask_into,
)


@gluon.constexpr_function
def _plane_layout(shape: list[int], bits: int, warps: int) -> gl.constexpr:
    """Each thread gets the words that hold its codes. At 2 bits and 1, it shares them with others."""

    def powers(first: int, end: int) -> list[int]:
        return [2**power for power in range(first.bit_length() - 1, end.bit_length() - 1)]

    _, rows, words = shape
    registers = [[0, 0, word] for word in powers(bits, words)] + [[0, row, 0] for row in powers(8 * warps, rows)]
    lanes = [[0, 0, bits // 4], [0, 0, bits // 2], [0, 1, 0], [0, 2, 0], [0, 4, 0]]
    return gl.DistributedLinearLayout(
        [*registers, [1, 0, 0]], lanes, [[0, row, 0] for row in powers(8, 8 * warps)], [], list(shape)
    )


@gluon.jit
def load_plane(tile: gl.shared_memory_descriptor, BITS: gl.constexpr) -> gl.tensor:
    """[half, row, words]. Below 4 bits, a block still gives four words with a code in each nibble."""
    words = tile.load(_plane_layout(tile.shape, min(BITS, 4), gl.num_warps()))
    if BITS < 4:
        LAYOUT: gl.constexpr = gl.BlockedLayout(
            [1, 1, 1, 1, 1], [1, 8, 1, BITS, 4 // BITS], [1, gl.num_warps(), 1, 1, 1], [4, 3, 2, 1, 0]
        )
        words = gl.convert_layout(words.reshape(2, tile.shape[1], tile.shape[2] // BITS, BITS, 1), LAYOUT, True)
        words = words >> BITS * indices(4 // BITS, LAYOUT, 5, 4) & 0x11111111 * (2**BITS - 1)
        words = words.reshape(2, tile.shape[1], tile.shape[2] * 4 // BITS)
    return words


@gluon.jit
def piece(whole: gl.tensor, INDEX: gl.constexpr, COUNT: gl.constexpr) -> gl.tensor:
    """One of COUNT equal runs of the last axis. What is too short to cut belongs to several pieces."""
    if COUNT == 1 or len(whole.shape) == 0 or whole.shape[2] == 1:
        return whole
    else:  # noqa: RET505 (both branches would be compiled)
        halves = whole.reshape(2, whole.shape[1], 2, whole.shape[2] // 2).permute(0, 1, 3, 2).split()
        return piece(halves[INDEX // (COUNT // 2)], INDEX % (COUNT // 2), COUNT // 2)


@gluon.jit
def _by_span(tensor: gl.tensor, SPANS: gl.constexpr) -> gl.tensor:
    """[half, row, span, rest], in the layout in which scales broadcast over words."""
    if len(tensor.shape):
        LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1, SPANS, 1], [1, 8, 1, 4], [1, gl.num_warps(), 1, 1], [3, 2, 1, 0])
        tensor = gl.convert_layout(tensor.reshape(2, tensor.shape[1], SPANS, tensor.shape[2] // SPANS), LAYOUT, True)
    return tensor


@gluon.jit
def _for_nibble(part: gl.tensor, NIBBLE: gl.constexpr, SPANS: gl.constexpr) -> gl.tensor:
    """Where a block has two spans, a byte's low nibble is in the first and its high nibble in the second."""
    if len(part.shape) and part.shape[2] > SPANS:
        part = part.reshape(2, part.shape[1], SPANS, 2).split()[NIBBLE]
    return _by_span(part, SPANS)


@gluon.jit
def _weigh(pairs: gl.tensor, terms: gl.tuple, NIBBLE: gl.constexpr, FORM: gl.constexpr) -> gl.tensor:
    """[..., 2]: (pairs - zero) * scale + offset.

    It is marked impure to hold it in its place. A matrix instruction goes on reading its registers until it is waited
    for, and the compiler would otherwise write the next turn's weights to them before that wait.
    """
    SPANS: gl.constexpr = pairs.shape[2]
    HAS_ZERO: gl.constexpr = FORM.SHIFT == "zeros" or (FORM.BITS < 8 and FORM.FLOAT4 == 0)
    zero, scale, offset = terms
    TEXT: gl.constexpr = for_pairs(
        "{.reg .b32 v, z, s, o; mov.b32 z, {$3, $3}; mov.b32 s, {$4, $4}; mov.b32 o, {$5, $5};"
        + (" sub.PAIR v, $2, z;" if HAS_ZERO else " mov.b32 v, $2;")
        + " fma.rn.PAIR v, v, s, o; mov.b32 {$0, $1}, v;}",
        scale.dtype,
    )
    first, second = gl.inline_asm_elementwise(
        TEXT,
        "=h,=h,r,h,h,h",
        [
            pairs,
            _for_nibble(zero, NIBBLE, SPANS),
            _for_nibble(scale, NIBBLE, SPANS),
            _for_nibble(offset, NIBBLE, SPANS),
        ],
        (scale.dtype, scale.dtype),
        False,
        1,
    )
    return gl.join(first, second)


@gluon.jit
def _weigh_codes(
    low: gl.tensor, high: gl.tensor, SHIFT: gl.constexpr, terms: gl.tuple, FORM: gl.constexpr
) -> gl.tensor:
    """The two that lie 16 bits apart at SHIFT. Integers come out plus `integer_base`, which the zero takes off."""
    DTYPE: gl.constexpr = terms[1].dtype
    if FORM.FLOAT4 != 0:
        pairs = float4_pair(low, SHIFT, DTYPE)
    else:
        pairs = mask_into(low >> SHIFT, 0x000F000F, integer_base_pair(DTYPE))
    if len(high.shape):
        pairs = mask_into(high >> SHIFT - 4 if SHIFT else high << 4, 0x00F000F0, pairs)
    return _weigh(pairs, terms, SHIFT // 4 % 2, FORM)


@gluon.jit
def unpack(low: gl.tensor, high: gl.tensor, affine: gl.tuple, FORM: gl.constexpr, DTYPE: gl.constexpr) -> gl.tensor:
    """[half, row, columns] weights. For codes of 8 bits, `low` holds two to an int16. Float4 lacks a factor."""
    ROWS: gl.constexpr = low.shape[1]
    scale, shift = apply_steps(affine, FORM, gl.float32 if FORM.FLOAT8 else affine[0].dtype)
    BASE: gl.constexpr = 0 if FORM.BITS == 8 else integer_base(DTYPE) + FORM.MIDDLE
    zero = shift.to(DTYPE) + BASE if FORM.SHIFT == "zeros" else gl.to_tensor(1.0 * BASE).to(DTYPE)
    offset = shift.to(DTYPE) if FORM.SHIFT == "offsets" else gl.to_tensor(-0.0).to(DTYPE)
    if FORM.FLOAT4 != 0:
        scale = scale.to(DTYPE) * float4_factors(DTYPE)[0]
    terms = (zero, (scale * byte_factor(FORM.FLOAT8, DTYPE)).to(DTYPE), offset)
    if FORM.BITS == 8:
        pairs = byte_pair(_by_span(low, scale.shape[2]).to(gl.uint16).to(gl.int32), 0, FORM.FLOAT8, DTYPE)
        values = _weigh(pairs, terms, 0, FORM)
    else:
        BLOCKS: gl.constexpr = low.shape[2] // 4
        low, high = _by_span(low, min(scale.shape[2], BLOCKS)), _by_span(high, min(scale.shape[2], BLOCKS))
        if FORM.BITS == 3:
            low, high = low | high << 2, gl.to_tensor(0)
        first = gl.join(_weigh_codes(low, high, 0, terms, FORM), _weigh_codes(low, high, 8, terms, FORM))
        second = gl.join(_weigh_codes(low, high, 4, terms, FORM), _weigh_codes(low, high, 12, terms, FORM))
        values = gl.join(first, second).reshape(2 * ROWS, BLOCKS, 8, 2, 2).permute(0, 1, 4, 3, 2)
    return values.reshape(2, ROWS, values.numel // (2 * ROWS))
