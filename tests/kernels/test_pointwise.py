import pytest
import torch

from cypris_kernels.activation import silu_gate_reference, silu_gate_triton
from cypris_kernels.norm import add_rms_norm_reference, add_rms_norm_triton
from cypris_kernels.rope import rope_and_store_triton
from tests.support.compare import assert_lines_close
from tests.support.rope import check_rope_and_store


@pytest.mark.parametrize("width", [576, 4096])
@pytest.mark.parametrize("with_update", [False, True])
def test_add_rms_norm(width, with_update, half, any_card):
    stream, weight = torch.randn(5, width).to(half) * 30, torch.randn(width).to(half)
    update = torch.randn_like(stream) * 30 if with_update else None
    expected_stream = stream.clone()
    expected = add_rms_norm_reference(expected_stream, update, weight, 10.0)
    assert_lines_close(add_rms_norm_triton(stream, update, weight, 10.0), expected)
    assert torch.equal(stream, expected_stream)


@pytest.mark.parametrize("width", [100, 1536])
def test_silu_gate(width, half, any_card):
    gate_up = torch.randn(3, 2 * width).to(half) * 4
    assert_lines_close(silu_gate_triton(gate_up), silu_gate_reference(gate_up.double()))


@pytest.mark.parametrize(("heads", "kv_heads", "head_size"), [(32, 8, 128), (9, 3, 64), (2, 1, 120)])
@pytest.mark.parametrize("normed", [False, True])
def test_rope_and_store(heads, kv_heads, head_size, normed, half, any_card):
    actual = check_rope_and_store(rope_and_store_triton, range(15, 18), heads, kv_heads, head_size, normed, half)
    written = actual.abs().sum((0, 2, 4)).nonzero().tolist()
    assert written == [[1, 0], [1, 1], [3, 15], [4, 8]]
