import math
from functools import partial

import pytest
import torch

from cypris_kernels import card
from cypris_kernels.packed import gpu, stacked_linear
from cypris_kernels.packed.decode import dequantize_triton
from cypris_kernels.packed.gpu import packed_linear_triton
from cypris_kernels.packed.hopper import hopper_linear
from cypris_kernels.packed.inputs import narrow_reference, narrow_triton
from cypris_kernels.packed.matrix import matrix_linear
from cypris_kernels.packed.planes import PLANE_BITS, join_planes, split_planes
from cypris_kernels.packed.reference import dequantize_reference, packed_linear_reference
from cypris_kernels.packed.tiles import NARROW_SHAPES, UNPACKING_SHAPES, HopperTile, VectorTile, hopper_tile
from cypris_kernels.packed.vector import vector_linear
from cypris_kernels.tuning.packed import VECTOR_TILES
from tests.support.compare import assert_lines_close
from tests.support.compile_for import CARDS
from tests.support.packed import FORMS, hopper_only, name_of, random_packed

ON_GPU = torch.cuda.is_available()
every_form = pytest.mark.parametrize("form", FORMS, ids=name_of)
NARROW_FORMS = {torch.int8: {"bits": 8}, torch.float8_e4m3fn: {"bits": 8, "kind": "float8"}}


def check_product(multiply, weight, tokens, dtype, *, gated=False, with_bias=False):
    x = torch.randn(tokens, weight.layout.inputs) / dequantize_reference(weight[:64]).norm(dim=1).mean()
    x, bias = x.to(dtype), torch.randn(len(weight)).to(dtype) if with_bias else None
    assert_lines_close(multiply(x, weight, bias, gated), packed_linear_reference(x.float(), weight, bias, gated))


def into_poison(kernel):
    def multiply(x, weight, bias, gated):
        kernel(out := x.new_full((len(x), len(weight) // (1 + gated)), math.nan), x, weight, bias, gated)
        return out

    return multiply


@pytest.mark.parametrize("bits", PLANE_BITS)
def test_planes_hold_every_code_in_its_own_bits(bits):
    codes = torch.randint(2**bits, (5, 96), dtype=torch.uint8)
    planes = split_planes(codes, bits)
    assert 8 * sum(plane.numel() for plane in planes if plane is not None) == bits * codes.numel()
    assert torch.equal(join_planes(*planes, bits), codes)


@every_form
def test_dequantizing_and_looking_up(form):
    for columns, group in [(96, 16), (608, 256), (192, 48), (576, 576)]:
        weight, rows = random_packed(11, columns, columns, group, torch.float32, **form), torch.tensor([9, 0, 9])
        expected = dequantize_reference(weight)
        assert_lines_close(dequantize_triton(weight, torch.float32), expected)
    assert_lines_close(dequantize_triton(weight, torch.float32, rows.int()), expected[rows])


@every_form
def test_every_layout(form, half, any_card):
    """With a short last group, an odd number of rows, and an order with padding."""
    for tokens in (1, 5) if ON_GPU else (5,):
        check_product(packed_linear_triton, random_packed(67, 203, 224, 64, **form), tokens, half, with_bias=True)


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(
    ("tokens", "is_wide"), [pytest.param(1, False, marks=pytest.mark.gpu), (40, False), (70, False), (3, True)]
)
def test_every_path(tokens, is_wide, gated, half, any_card, monkeypatch):
    monkeypatch.setattr(gpu, "UNPACKED_AT_ONCE", 1)
    weight = random_packed(272, 256, 256, 32, bits=4, shift="zeros")
    check_product(packed_linear_triton, weight, tokens, torch.float32 if is_wide else half, gated=gated, with_bias=True)


@pytest.mark.parametrize(("tokens", "columns", "gated"), [(5, 96, False), (40, 224, True)])
def test_the_portable_kernel_with_hoppers_order_of_operands(tokens, columns, gated, half, monkeypatch):
    monkeypatch.setattr(card, "current", lambda: CARDS["sm_90"][1])
    monkeypatch.setattr(card, "early_launch", lambda: {"EARLY": False})
    weight = random_packed(134, columns, columns, 32, bits=4, kind="row tables")
    check_product(into_poison(matrix_linear), weight, tokens, half, gated=gated, with_bias=True)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 7, 100])
def test_a_stack_of_several_forms(tokens, half, any_card):
    stack = [
        random_packed(128, 512, 512, 32, bits=4),
        (torch.randn(32, 512) / 20).to(half),
        random_packed(96, 512, 512, 16, bits=6),
    ]
    x, bias = torch.randn(tokens, 512).to(half), torch.randn(256).to(half)
    whole = torch.cat([part if isinstance(part, torch.Tensor) else dequantize_reference(part) for part in stack])
    assert_lines_close(stacked_linear(x, stack, bias, False), x.float() @ whole.T + bias)


@pytest.mark.parametrize("dtype", NARROW_FORMS)
@pytest.mark.parametrize("peak", [math.inf, 1.5])
def test_narrowing(dtype, peak, half):
    if dtype.is_floating_point and not (ON_GPU and card.current().hopper):
        pytest.skip("it runs only on Hopper, and the interpreter rounds float8 wrongly")
    x = torch.randn(5, 700).to(half)
    x[3], x[4, 5] = 0, math.nan
    (ours, scales), (expected, expected_scales) = narrow_triton(x, dtype, peak), narrow_reference(x, dtype, peak)
    torch.testing.assert_close(scales[:4], expected_scales[:4])
    assert (ours[:4].float() != expected[:4].float()).float().mean() < 0.01  # Ties may round the other way.
    assert (ours[4].float() * scales[4]).isnan().any()


@pytest.mark.gpu
@pytest.mark.parametrize("tile", [VectorTile(2, 1), *VECTOR_TILES], ids=str)
def test_every_vector_tile(tile, half):
    for rows, gated, form in [(203, False, {"bits": 4, "shift": "zeros"}), (202, True, {"bits": 8, "kind": "float8"})]:
        multiply = into_poison(partial(vector_linear, tile=tile))
        check_product(multiply, random_packed(rows, 9344, 9344, 128, **form), 1, half, gated=gated, with_bias=True)


@hopper_only
@every_form
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_layout_on_hopper(form, dtype):
    group = [16, 32, 128, 384, 1024][FORMS.index(form) % 5]
    weight = random_packed(208, 1024, 1024, group, torch.float32 if group == 32 else dtype, **form)
    for tokens in (1, 3, 300):
        check_product(packed_linear_triton, weight, tokens, dtype, gated=dtype == torch.float16)
    wide = random_packed(28672, 1024, 1024, group, torch.float32 if group == 32 else dtype, **form)
    check_product(packed_linear_triton, wide, 5, dtype, gated=True)  # Simple layouts get the tile of 8 tokens.


@hopper_only
@pytest.mark.parametrize("shape", UNPACKING_SHAPES, ids=str)
def test_every_unpacking_tile(shape):
    weight = random_packed(4112, 6144, 6144, 128, bits=4)
    folds = [fold for fold in (2, 4) if shape.warps == 4 and shape.tokens <= 64]
    for tile in [*(HopperTile(shape, 1, n) for n in (1, 2, 4)), *(HopperTile(shape, fold) for fold in folds)]:
        multiply = into_poison(lambda out, x, *rest, tile=tile: hopper_linear(out, x, None, *rest, tile))
        for gated in (False, True):
            check_product(multiply, weight, 2 * shape.tokens - 3, torch.float16, gated=gated, with_bias=True)


@hopper_only
@pytest.mark.parametrize("shape", NARROW_SHAPES, ids=str)
@pytest.mark.parametrize("dtype", NARROW_FORMS)
def test_every_narrow_tile(shape, dtype):
    weight, bias = random_packed(1040, 4096, 4096, 4096, **NARROW_FORMS[dtype]), torch.randn(1040).bfloat16()
    x, scales = narrow_reference(torch.randn(2 * shape.tokens - 3, 4096), dtype, math.inf)
    for gated, splits in [(False, 1), (True, 2), (False, 4)]:
        expected = packed_linear_reference(x.float() * scales[:, None], weight, bias, gated)
        out = torch.full_like(expected, math.nan, dtype=torch.bfloat16)
        hopper_linear(out, x, scales, weight, bias, gated, HopperTile(shape, 1, splits))
        assert_lines_close(out, expected)


def test_chosen_tiles_divide_the_matrix_and_fit_the_card(monkeypatch):
    monkeypatch.setattr(card, "current", lambda: CARDS["sm_90"][1])
    for outputs, columns in [(6144, 4096), (4096, 14336), (8192, 29568), (151936, 896), (16, 128)]:
        for tokens in (2, 5, 16, 33, 200, 700, 8192):
            for bits, narrow in [(4, False), (8, False), (8, True)]:
                shape, fold, splits = hopper_tile(tokens, outputs, columns, bits, narrow=narrow)
                assert columns % (shape.columns * fold) == 0 and columns // shape.columns >= splits
                stage_bytes = shape.columns * (shape.tokens * (2 - narrow) + shape.rows * bits // 8)
                assert 2 <= shape.stages <= card.current().shared_bytes // stage_bytes
    assert hopper_tile(8, 32001, 4096, 4, narrow=False) is hopper_tile(8, 4096, 576, 4, narrow=False) is None
