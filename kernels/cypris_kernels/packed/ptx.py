"""What the Gluon kernels share: NVIDIA instructions that Triton would not choose, and index helpers.

Gluon is Triton with explicit layouts. Left to itself, Triton sends scales and unpacked weights through shared memory.
A "pair" is two 16-bit floats in one int32.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

# Both have had two names in the releases of Triton that we support.
barrier = getattr(gl, "barrier", None) or gl.thread_barrier
fetch = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared


@gluon.jit
def _instruction(TEXT: gl.constexpr, a: gl.tensor, b: gl.tensor, c: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise(TEXT, "=r,r,r,r", [a, b, c], gl.int32, True, 1)


@gluon.jit
def mask_into(words: gl.tensor, mask: gl.tensor, rest: gl.tensor) -> gl.tensor:
    """words & mask | rest, as one instruction."""
    return _instruction("lop3.b32 $0, $1, $2, $3, 0xEA;", words, mask, rest)


@gluon.jit
def pick_bytes(first: gl.tensor, second: gl.tensor, selector: gl.tensor) -> gl.tensor:
    """Each nibble of `selector` names a byte of the result: 0 to 3 are `first`'s, and 8 more gives only the sign."""
    return _instruction("prmt.b32 $0, $1, $2, $3;", first, second, selector)


@gluon.constexpr_function
def for_pairs(text: str, dtype: gl.dtype) -> str:
    return text.replace("PAIR", "bf16x2" if dtype.is_bf16() else "f16x2")


@gluon.constexpr_function
def integer_base(dtype: gl.dtype) -> int:
    """From this value on, the type's last bit is worth 1."""
    return 128 if dtype.is_bf16() else 1024


@gluon.constexpr_function
def integer_base_pair(dtype: gl.dtype) -> int:
    return 0x43004300 if dtype.is_bf16() else 0x64006400


@gluon.constexpr_function
def byte_factor(float8: bool, dtype: gl.dtype) -> float:
    """What `byte_pair` must be multiplied by: float8's exponent keeps its own bias."""
    return 1.0 if not float8 else 2.0**120 if dtype.is_bf16() else 2.0**8


@gluon.jit
def byte_pair(words: gl.tensor, HALF: gl.constexpr, FLOAT8: gl.constexpr, DTYPE: gl.constexpr) -> gl.tensor:
    """The two int8 or float8 in one half of each word."""
    widened = pick_bytes(words, 0, 0x9180 + 0x2222 * HALF)
    if FLOAT8:
        pairs = widened << 4 & ~0x780F780F if DTYPE.is_bf16() else widened << 7 & ~0x407F407F
    else:  # The low seven bits, less the sign bit's worth.
        BASE: gl.constexpr = integer_base_pair(DTYPE)
        low, sign = mask_into(widened, 0x007F007F, BASE), mask_into(widened, 0x00800080, BASE)
        pairs = _instruction(for_pairs("sub.PAIR $0, $1, $2;", DTYPE), low, sign, 0)
    return pairs


@gluon.constexpr_function
def float4_factors(dtype: gl.dtype) -> tuple[float, float]:
    """What `float4_pair` must be multiplied by: a part for the scales, which must stay finite, and one for sums."""
    return (2.0**96, 2.0**30) if dtype.is_bf16() else (2.0**8, 2.0**6)


@gluon.jit
def float4_pair(words: gl.tensor, SHIFT: gl.constexpr, DTYPE: gl.constexpr) -> gl.tensor:
    """The two float4 that lie 16 bits apart at SHIFT. A product copies each to where its sign and its size belong."""
    NIBBLE: gl.constexpr = SHIFT % 8
    codes = words >> SHIFT - NIBBLE & 0x000F000F << NIBBLE
    if DTYPE.is_bf16():
        pairs = codes * (0x1040 >> NIBBLE) & ~0x7E3F7E3F
    else:  # The copies would overlap.
        pairs = mask_into(codes << 9 - NIBBLE, 0x0E000E00, codes << 12 - NIBBLE & ~0x7FFF7FFF)
    return pairs


@gluon.jit
def widen_pair(pairs: gl.tensor, DTYPE: gl.constexpr) -> gl.tuple:
    """Both members, as float32."""
    first, second = gl.inline_asm_elementwise(
        "mov.b32 {$0, $1}, $2;", "=h,=h,r", [pairs], (gl.int16, gl.int16), True, 1
    )
    return first.to(DTYPE, bitcast=True).to(gl.float32), second.to(DTYPE, bitcast=True).to(gl.float32)


@gluon.jit
def await_inputs(EARLY: gl.constexpr) -> None:
    """As `card.await_inputs`."""
    if EARLY:
        gl.inline_asm_elementwise(
            "griddepcontrol.launch_dependents; griddepcontrol.wait; // $0", "=r", [], gl.int32, False, 1
        )


@gluon.constexpr_function
def _only(layout: gl.constexpr, rank: int, axis: int) -> gl.constexpr:
    for other in reversed(range(rank)):
        if other != axis:
            layout = gl.SliceLayout(other, layout)
    return layout


@gluon.jit
def indices(COUNT: gl.constexpr, LAYOUT: gl.constexpr, RANK: gl.constexpr, AXIS: gl.constexpr) -> gl.tensor:
    """0 to COUNT - 1 along one axis, ready to broadcast in LAYOUT."""
    index = gl.arange(0, COUNT, _only(LAYOUT, RANK, AXIS))
    for other in gl.static_range(RANK):
        if other != AXIS:
            index = gl.expand_dims(index, other)
    return index


@gluon.jit
def along(like: gl.tensor, AXIS: gl.constexpr, COUNT: gl.constexpr = None) -> gl.tensor:
    """`indices` in a tensor's layout; by default as many as it has along that axis."""
    LAYOUT: gl.constexpr = like.type.layout
    return indices(COUNT or like.shape[AXIS], LAYOUT, len(like.shape), AXIS)
