"""The C kernels against the torch references, for each instruction set that this machine has."""

import functools
import itertools
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch

from cypris_kernels import cpu, invariance
from cypris_kernels.activation import ACTIVATIONS, activate_reference
from cypris_kernels.attention.reference import paged_attention_reference
from cypris_kernels.cpu.layer import activate_cpu, add_norm_cpu, paged_attention_cpu, rope_and_store_cpu
from cypris_kernels.cpu.lora import add_low_rank_cpu
from cypris_kernels.cpu.matmul import linear_cpu, look_up_cpu
from cypris_kernels.linear import linear_reference
from cypris_kernels.lora.reference import add_low_rank_reference
from cypris_kernels.lora.slots import Selection, Site
from cypris_kernels.norm import LAYER, RMS, NormStyle, add_norm_reference
from cypris_kernels.packed.layout import Unpacked
from cypris_kernels.packed.reference import dequantize_reference, packed_linear_reference
from tests.support.compare import assert_lines_close
from tests.support.lora import in_float32, random_slots
from tests.support.packed import FORMS, name_of, random_packed
from tests.support.paged import FLOAT8S, check_every_float8, paged_step, with_spans
from tests.support.rope import VARIANTS, check_float8_rounding, check_float8_store, check_rope_and_store

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")

build = cpu.library.__wrapped__  # Without its cache.

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
COMPILERS = ["cc", *["cc -march=haswell"] * ("avx512f" in Path("/proc/cpuinfo").read_text())]


@functools.cache
def built_by(compiler):
    with mock.patch.dict(os.environ, CC=compiler):
        return build()


@pytest.fixture(autouse=True, params=COMPILERS)
def instruction_set(request, monkeypatch, default_device):
    monkeypatch.setattr(cpu, "library", lambda: built_by(request.param))
    with torch.device("cpu"):
        yield


@pytest.mark.parametrize("form", FORMS, ids=name_of)
def test_every_layout(form):
    # Short last groups, several slabs, and an order with padding.
    shapes = [(38, 96, 96, 16), (70, 1632, 1632, 256), (22, 203, 224, 48), (18, 570, 576, 576)]
    wide, half = torch.float32, torch.float16
    for shape, scale_dtype in zip(shapes, itertools.cycle(DTYPES)):
        weight = random_packed(*shape, scale_dtype, **form)
        for tokens, dtype, gated in [(1, wide, False), (7, wide, True), (1, half, False), (7, half, False)]:
            x, bias = torch.randn(tokens, shape[1]).to(dtype), torch.randn(len(weight)).to(dtype) / 8
            assert_lines_close(
                linear_cpu(x, weight, bias, gated), packed_linear_reference(x.float(), weight, bias, gated)
            )
        rows = torch.tensor([len(weight) - 1, 0, 5, 5], dtype=torch.int32)
        assert_lines_close(look_up_cpu(weight, rows, torch.float32), dequantize_reference(weight[rows]))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("outputs", "inputs"), [(6, 5), (202, 576), (50, 1571), (66, 2100)])
def test_plain_weights(outputs, inputs, dtype):
    weight = (torch.randn(outputs, inputs) / inputs**0.5).to(dtype)
    for tokens, gated in itertools.product([0, 1, 2, 3, 4, 5, 8, 301], [False, True]):
        x, bias = torch.randn(inputs, tokens).to(dtype).T, weight[:, 0] if tokens % 2 else None
        expected = linear_reference(x.double(), weight.double(), None if bias is None else bias.double(), gated)
        assert_lines_close(linear_cpu(x, weight, bias, gated), expected)


@pytest.mark.parametrize("dtype", DTYPES)
def test_an_invariant_product_gives_a_token_the_same_bits_among_any_others(dtype, monkeypatch):
    """Between them, these counts take every height of tile, several pieces, and the threads."""
    monkeypatch.setattr(invariance, "_required", True)
    plain = [(torch.randn(70, inputs) / 32).to(dtype) for inputs in (1632, 203)]
    packed = [random_packed(70, 1632, 1632, 32, torch.float16, **form) for form in FORMS]
    for weight, gated in zip(plain + packed, itertools.cycle([False, True])):
        inputs = weight.shape[1] if torch.is_tensor(weight) else weight.layout.inputs
        x, bias = torch.randn(135, inputs).to(dtype), torch.randn(70).to(dtype)
        together = linear_cpu(x, weight, bias, gated)
        for tokens in range(1, 8):
            assert torch.equal(linear_cpu(x[-tokens:], weight, bias, gated), together[-tokens:])


@pytest.mark.parametrize("spread", [0, 3])
def test_fixed_point_neither_overflows_nor_loses_small_rows_and_tokens(spread):
    """Equal values make the largest sums, and a wide spread has outliers."""
    sizes = torch.tensor([1e-12, 1e-3, 1, 1e12])[:, None]
    x, weight = (((torch.randn(4, 3072) * spread).exp() * sizes).bfloat16() for _ in range(2))
    expected = x.double() @ weight.double().T
    norms = x.double().norm(dim=1)[:, None] * weight.double().norm(dim=1)
    assert ((linear_cpu(x, weight, None, False) - expected).abs() < 2**-8 * expected + 1e-4 * norms).all()
    assert not linear_cpu(x * 0, weight, None, False).any() and not linear_cpu(x, weight * 0, None, False).any()


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_results_are_rounded_as_torch_rounds_them(dtype):
    special = [torch.inf, -torch.inf, torch.nan, 1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 1e-7, 7e4, 3.4e38]
    weight = torch.cat([torch.tensor(special), torch.randn(500)])[:, None]
    out = linear_cpu(torch.ones(1, 1, dtype=dtype), weight, None, False)
    torch.testing.assert_close(out, weight.T.to(dtype), rtol=0, atol=0, equal_nan=True)


def test_every_float8():
    weight = random_packed(1, 256, 256, 256, torch.float32, bits=8, kind="float8")
    weight.write(Unpacked(codes := torch.arange(256).byte()[None], torch.ones(1, 1)))
    out = look_up_cpu(weight, torch.tensor([0]), torch.float32)
    torch.testing.assert_close(out, codes.view(torch.float8_e4m3fn).float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("gated", [False, True])
def test_what_is_not_finite_spoils_its_own_results_only(dtype, poison, gated):
    plain, packed = torch.randn(40, 64).to(dtype), random_packed(40, 64, 64, 32, dtype, bits=4)
    for weight, tokens in itertools.product([plain, packed], [1, 6]):
        x = torch.randn(tokens, 64).to(dtype)
        x[0, 37] = poison
        out = linear_cpu(x, weight, None, gated)
        assert not out[0].isfinite().any() and out[1:].isfinite().all()
    plain[3, 9] = packed.scales[3, 1] = poison
    for weight, tokens in itertools.product([plain, packed], [1, 6]):
        out = linear_cpu(torch.randn(tokens, 64).to(dtype), weight, None, gated)
        assert (out.isfinite() == (torch.arange(out.shape[1]) != 3)).all()


def test_the_gate_over_its_whole_range():
    x = torch.stack([torch.linspace(-80, 100, 999), torch.ones(999)], dim=1)
    assert_lines_close(
        linear_cpu(x + 0.01, torch.eye(2), None, True), linear_reference(x + 0.01, torch.eye(2), None, True)
    )


def test_callers_on_several_threads():
    weight, lines = torch.randn(2000, 256), torch.randn(200, 3, 256)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: linear_cpu(x, weight, None, False), lines))
    assert_lines_close(torch.stack(results), lines @ weight.T)


@pytest.mark.parametrize("row", [-1, 4])
def test_a_row_that_the_table_lacks(row):
    with pytest.raises(IndexError):
        look_up_cpu(random_packed(4, 32, 32, 32, torch.float16, bits=8), torch.tensor([0, row]), torch.float32)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("tokens", "width"), [(1, 576), (40, 99)])
@pytest.mark.parametrize("with_update", [False, True])
@pytest.mark.parametrize("style", [RMS, LAYER, NormStyle(plus_one=True)])
def test_add_norm(tokens, width, with_update, style, dtype):
    stream, weight = torch.randn(tokens, width).to(dtype) * 30 + 10, torch.randn(width).to(dtype)
    bias = weight.flip(0) if style.centred else None
    update, expected_stream = torch.randn_like(stream) * 30 if with_update else None, stream.clone()
    expected = add_norm_reference(expected_stream, update, weight, 10.0, style, bias)
    assert_lines_close(add_norm_cpu(stream, update, weight, 10.0, style, bias), expected)
    assert torch.equal(stream, expected_stream)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("heads", "kv_heads", "head_size"), [(9, 3, 64), (2, 1, 122)])
@pytest.mark.parametrize("variant", VARIANTS.values(), ids=VARIANTS)
def test_rope_and_store(heads, kv_heads, head_size, variant, dtype):
    check_rope_and_store(rope_and_store_cpu, range(5, 25), heads, kv_heads, head_size, dtype, **variant)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_size", "dtype", "page_size", "window"),
    [
        (9, 3, 64, torch.bfloat16, 16, None),
        (8, 2, 128, torch.float32, 64, None),
        (7, 1, 120, torch.float16, 128, None),
        (32, 1, 6, torch.float32, 16, 1),
        (2, 2, 80, torch.float32, 32, 24),
        (4, 2, 256, torch.float16, 64, 150),
    ],
)
@pytest.mark.parametrize("float8", [None, *FLOAT8S])
def test_attention(heads, kv_heads, head_size, dtype, page_size, window, float8):
    """The cache holds NaN wherever no token may look."""
    sequences = [(1, 1), (1, 300), (70, 70), (1, 64), (2, 130), (45, 200), (1, 65), (40, 500)]
    step = paged_step(sequences, heads, kv_heads, head_size, dtype, page_size, window, float8=float8)
    arguments = step.queries, 0.3, step.tokens, step.cache
    assert_lines_close(paged_attention_cpu(*arguments), paged_attention_reference(*arguments))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_size", "dtype", "options"),
    [
        (3, 3, 32, torch.float32, {}),
        (36, 2, 26, torch.float32, {"page_size": 32}),
        (4, 2, 80, torch.bfloat16, {"window": 60}),
        (2, 1, 64, torch.float16, {"float8": FLOAT8S[0]}),
    ],
)
def test_attention_of_whole_prompts(heads, kv_heads, head_size, dtype, options):
    lengths = [1, 2, 15, 16, 17, 33, 49, 130]
    step = paged_step(
        [*((length, length) for length in lengths), (70, 100)], heads, kv_heads, head_size, dtype, **options
    )
    step = with_spans(step, [*([(0, length)] for length in lengths), [(31, 97)]])
    arguments = step.queries, 0.3, step.tokens, step.cache
    assert_lines_close(paged_attention_cpu(*arguments), paged_attention_reference(*arguments))


@pytest.mark.parametrize("activation", sorted(set(ACTIVATIONS.values())))
def test_activations(activation):
    for dtype, gated in itertools.product(DTYPES, [False, True]):
        x = (torch.randn(19, 202) * 4).to(dtype)
        assert_lines_close(activate_cpu(x, activation, gated), activate_reference(x.double(), activation, gated))
    x = torch.cat([torch.linspace(-12, 12, 999), torch.tensor([-1e30, 1e9, torch.inf, torch.nan])])[None]
    expected = activate_reference(x.double(), activation, False).float()
    torch.testing.assert_close(activate_cpu(x, activation, False), expected, rtol=1e-6, atol=1e-6, equal_nan=True)


@pytest.mark.parametrize("float8", FLOAT8S)
def test_every_code_of_a_float8_cache(float8):
    check_every_float8(lambda step: paged_attention_cpu(step.queries, 0.3, step.tokens, step.cache), float8, 2)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("float8", FLOAT8S)
def test_float8_is_stored(dtype, float8):
    check_float8_rounding(rope_and_store_cpu, float8)
    check_float8_store(rope_and_store_cpu, 9, 3, 122, dtype, float8)


@pytest.mark.parametrize("part", ["keys", "values"])
def test_a_nan_in_the_cache_reaches_the_tokens_that_see_it(part):
    step = paged_step([(10, 10), (1, 30)], 4, 2, 32, torch.bfloat16)
    getattr(step.cache, part)[step.cache.page_table[step.tokens.rows[0], 0], 0, 6, 0] = torch.nan
    out = paged_attention_cpu(step.queries, 0.3, step.tokens, step.cache)
    assert out.isnan().flatten(1).any(1).tolist() == [False] * 6 + [True] * 4 + [False]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("site", "gated"), [(Site(1, 203, (300, 64, 5)), False), (Site(0, 64, (72, 72)), True)])
def test_low_ranks(site, gated, dtype):
    sizes = [(site.inputs, outputs) for outputs in (*[8] * site.entry, *site.outputs)]
    ranks = [own[: len(sizes)] for own in ((16, 16, 16, 16), (0, 48, 0, 32))]
    selection = Selection(random_slots(sizes, ranks, dtype), torch.arange(20, dtype=torch.int32) % 3)
    x, out = (torch.randn(20, width).to(dtype) for width in (site.inputs, sum(site.outputs)))
    expected = add_low_rank_reference(out.float().clone(), x.float(), site, in_float32(selection), gated)
    assert_lines_close(add_low_rank_cpu(out, x, site, selection, gated), expected)
