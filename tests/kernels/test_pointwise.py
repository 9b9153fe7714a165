import pytest
import torch
from transformers.activations import ACT2FN

from cypris_kernels.activation import ACTIVATIONS, activate_reference, activate_triton
from cypris_kernels.norm import LAYER, RMS, NormStyle, add_norm, add_norm_reference, add_norm_triton
from cypris_kernels.paged import PagedKV, Tokens
from cypris_kernels.rope import rope_and_store, rope_and_store_reference, rope_and_store_triton
from tests.support.compare import assert_lines_close
from tests.support.paged import FLOAT8S
from tests.support.rope import (
    VARIANTS,
    check_angle_lines,
    check_float8_rounding,
    check_float8_store,
    check_rope_and_store,
)


@pytest.mark.parametrize(("width", "style"), [(4096, RMS), (576, RMS), (576, LAYER), (576, NormStyle(plus_one=True))])
@pytest.mark.parametrize("with_update", [False, True])
def test_add_norm(width, style, with_update, half, any_card):
    stream, weight = torch.randn(5, width).to(half) * 30 + 10, torch.randn(width).to(half)
    update, bias = torch.randn_like(stream) * 30 if with_update else None, weight.flip(0) if style.centred else None
    expected_stream = stream.clone()
    expected = add_norm_reference(expected_stream, update, weight, 10.0, style, bias)
    assert_lines_close(add_norm_triton(stream, update, weight, 10.0, style, bias), expected)
    assert torch.equal(stream, expected_stream)


@pytest.mark.parametrize("kernel", [add_norm, add_norm_triton])
@pytest.mark.parametrize("width", [24, 384, 1024])
def test_a_norm_may_replace_the_stream(kernel, width, half, any_card):
    stream, update, (weight, bias, *_) = torch.randn(3, 40, width).to(half)
    expected = add_norm_reference(stream.clone(), update, weight, 1e-12, LAYER, bias)
    assert kernel(stream, update, weight, 1e-12, LAYER, bias, stream) is stream
    assert_lines_close(stream, expected)


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize(("width", "gated"), [(100, True), (1536, True), (1100, False)])
def test_activations_are_those_of_transformers(name, width, gated, half, any_card):
    x = torch.randn(3, width << gated).to(half) * 4
    expected = ACT2FN[name](x[:, :width].double()) * (x[:, width:] if gated else 1)
    assert_lines_close(activate_triton(x, ACTIVATIONS[name], gated), expected)
    torch.testing.assert_close(activate_reference(x.double(), ACTIVATIONS[name], gated), expected)


@pytest.mark.parametrize(("heads", "kv_heads", "head_size"), [(32, 8, 128), (9, 3, 64), (2, 1, 120)])
@pytest.mark.parametrize("variant", VARIANTS.values(), ids=VARIANTS)
def test_rope_and_store(heads, kv_heads, head_size, variant, half, any_card):
    actual = check_rope_and_store(rope_and_store_triton, range(15, 18), heads, kv_heads, head_size, half, **variant)
    written = actual.abs().sum((0, 2, 4)).nonzero().tolist()
    assert written == [[1, 0], [1, 1], [3, 15], [4, 8]]


@pytest.mark.parametrize("kernel", [rope_and_store, rope_and_store_triton, rope_and_store_reference])
def test_angles_need_not_be_those_of_the_positions(kernel, half, any_card):
    check_angle_lines(kernel, half)


@pytest.mark.parametrize("kernel", [rope_and_store_triton, rope_and_store_reference])
@pytest.mark.parametrize("float8", FLOAT8S)
def test_float8_is_stored(kernel, float8, half, any_card):
    check_float8_rounding(kernel, float8)
    check_float8_store(kernel, 32, 8, 128, half, float8)
    check_float8_store(kernel, 9, 3, 120, half, float8)


@pytest.mark.parametrize("kernel", [rope_and_store_reference, rope_and_store_triton])
@pytest.mark.parametrize("poison", [torch.nan, -torch.inf])
def test_a_value_that_is_not_finite_spoils_its_key_instead(kernel, poison, half):
    heads, cache = torch.ones(3, 6, 16, dtype=half), torch.zeros(2, 1, 2, 16, 16, dtype=half)
    heads[1, 5, 9] = poison
    tokens = Tokens(torch.zeros(3).int(), torch.arange(3).int())
    kernel(heads.flatten(1), None, None, tokens, PagedKV(*cache, torch.zeros(1, 1).int()))
    assert (~cache.isfinite()).nonzero().tolist() == [[0, 0, 1, 1, 9]] and cache[0, 0, 1, 1, 9].isnan()
