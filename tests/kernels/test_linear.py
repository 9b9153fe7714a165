import pytest
import torch

from cypris_kernels import card
from cypris_kernels.linear import linear, linear_reference
from cypris_kernels.linear.persistent import persistent_linear
from cypris_kernels.linear.streaming import streaming_linear
from cypris_kernels.linear.tiles import LARGEST_TILE, PERSISTENT_TILES, StreamingTile
from tests.support.compare import assert_lines_close


def operands(tokens, outputs, inputs, dtype):
    return torch.randn(tokens, inputs).to(dtype), (torch.randn(outputs, inputs) / inputs**0.5).to(dtype)


TILES = [StreamingTile(1, 8, 256, 4, 1), StreamingTile(16, 32, 128, 4, 3), StreamingTile(32, 64, 64, 4, 3, 4)]


@pytest.mark.parametrize("tile", TILES)
@pytest.mark.parametrize(("outputs", "inputs"), [(128, 256), (202, 576)])
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("with_bias", [False, True])
def test_kernel(tile, outputs, inputs, gated, with_bias, half):
    x, weight = operands(max(1, tile.tokens - 3), outputs, inputs, half)
    bias = torch.randn(outputs).to(half) if with_bias else None
    expected = linear_reference(x.float(), weight.float(), bias.float() if with_bias else None, gated)
    assert_lines_close(streaming_linear(x, weight, bias, gated, tile), expected)


@pytest.mark.parametrize("gated", [False, True])
def test_more_tokens_than_a_tile_has(gated, half):
    x, weight = operands(37, 202, 72, half)
    expected = linear_reference(x.float(), weight.float(), None, gated)
    assert_lines_close(streaming_linear(x, weight, None, gated, TILES[1]), expected)


@pytest.mark.parametrize(
    ("tile", "sizes", "gated", "with_bias"),
    [
        (LARGEST_TILE, (2200, 1296, 64), True, False),
        *((tile, (130, 400, 72), gated, n % 2 != gated) for n, tile in enumerate(PERSISTENT_TILES) for gated in (0, 1)),
    ],
)
def test_kernel_for_many_tokens(tile, sizes, gated, with_bias, half):
    if torch.cuda.is_available() and not card.current().hopper:
        pytest.skip("it runs only on Hopper")
    x, weight = operands(*sizes, half)
    bias = torch.randn(len(weight)).to(half) if with_bias else None
    expected = linear_reference(x.float(), weight.float(), bias.float() if with_bias else None, gated)
    assert_lines_close(persistent_linear(x, weight, bias, gated, tile), expected)


def test_a_cpu_widens_large_weights_in_pieces():
    x, weight = (operand.cpu() for operand in operands(8, 5000, 1024, torch.bfloat16))
    assert_lines_close(linear(x, weight, weight[:, 0]), x.double() @ weight.double().T + weight[:, 0])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("outputs", "inputs", "gated"), [(6144, 4096, False), (1024, 3072, False), (37888, 3584, True)]
)
def test_whatever_is_chosen_for_a_size(outputs, inputs, gated, half, any_card):
    for tokens in (1, 16, 17, 48, 64, 100, 300, 1024, 2000):
        x, weight = operands(tokens, outputs, inputs, half)
        assert_lines_close(linear(x, weight, gated=gated), linear_reference(x.float(), weight.float(), None, gated))
