import pytest
import torch

from cypris_kernels.latent import LatentInputs, multiply_heads, store_latents_reference, store_latents_triton
from tests.support.compare import assert_lines_close
from tests.support.paged import FLOAT8S, paged_step


def turned(lanes, turns, interleaved):
    """As complex numbers."""
    pairs = (lanes[..., ::2], lanes[..., 1::2]) if interleaved else lanes.chunk(2, dim=-1)
    product = torch.complex(*(part.double() for part in pairs)) * torch.complex(turns.cos(), turns.sin())
    return torch.cat([product.real, product.imag], dim=-1)


@pytest.mark.parametrize("store", [store_latents_reference, store_latents_triton])
@pytest.mark.parametrize(
    ("heads", "latent", "rotary", "interleaved", "float8"),
    [(16, 512, 64, True, None), (19, 48, 12, False, None), (3, 512, 64, True, FLOAT8S[0])],
)
def test_lines_are_normed_rotated_and_stored(store, heads, latent, rotary, interleaved, float8, half):
    step = paged_step([(1, 40), (3, 18)], heads, 1, latent + rotary, half, float8=float8, rotary=rotary)
    cache, tokens, absorbed = step.cache, step.tokens, step.queries.clone()
    if float8:
        cache.scales[0] = 0.05
    turns = 6 * torch.rand(40, rotary // 2)
    queries, lines, gain = (
        torch.randn(shape).to(half) for shape in ((4, heads, 24 + rotary), (4, latent + rotary), latent)
    )
    before, angles = cache.keys.clone(), torch.cat([turns.cos(), turns.sin()], dim=1)
    store(absorbed, LatentInputs(queries, lines, gain, 0.1, angles, interleaved), tokens, cache)

    turns = turns[tokens.positions].double()
    assert torch.equal(absorbed[..., :latent], step.queries[..., :latent])
    assert_lines_close(absorbed[..., latent:], turned(queries[..., 24:], turns[:, None], interleaved))
    normed = torch.nn.functional.rms_norm(lines[:, :latent].double(), [latent], gain.double(), 0.1)
    expected = torch.cat([normed, turned(lines[:, latent:], turns, interleaved)], dim=1)
    written = cache.page_table[tokens.rows, tokens.positions // 16], 0, tokens.positions % 16
    if float8:
        torch.testing.assert_close(cache.keys[written].double() * 0.05, expected, rtol=1 / 15, atol=1e-4)
    else:
        assert_lines_close(cache.keys[written], expected)
    before[written] = cache.keys[written]
    assert torch.equal(cache.keys.view(torch.uint8), before.view(torch.uint8))


@pytest.mark.parametrize("tokens", [1, 9])
def test_heads_are_multiplied_between_views(tokens, half):
    x, weights, out = (torch.randn(shape).to(half) for shape in ((tokens, 3, 24), (3, 40, 32), (tokens, 3, 48)))
    untouched = out[..., 32:].clone()
    multiply_heads(out[..., :32], x[..., :16], weights[:, :16])
    assert_lines_close(out[..., :32], torch.einsum("thi,hio->tho", x[..., :16].double(), weights[:, :16].double()))
    assert torch.equal(out[..., 32:], untouched)
