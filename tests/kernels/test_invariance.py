"""In the invariant mode, a token's result has the same bits in any step.

Only a card can show that. The interpreter's products are NumPy's, so there the results only have to be close.
"""

from dataclasses import replace

import numpy as np
import pytest
import torch

from cypris_kernels import invariance
from cypris_kernels.attention import paged_attention_triton
from cypris_kernels.attention.flash import heads_of
from cypris_kernels.attention.reference import paged_attention_reference
from cypris_kernels.attention.work import WorkPlanner
from cypris_kernels.experts import Clamp
from cypris_kernels.experts.gpu import mix_experts_triton
from cypris_kernels.latent import multiply_heads_triton
from cypris_kernels.linear import linear_reference, linear_triton
from cypris_kernels.lora.gpu import add_low_rank_triton
from cypris_kernels.lora.reference import add_low_rank_reference
from cypris_kernels.lora.slots import Site
from cypris_kernels.mamba.convolution import convolve_triton
from cypris_kernels.mamba.scan import ScanInputs, selective_scan_triton
from cypris_kernels.packed.gpu import packed_linear_triton
from cypris_kernels.packed.reference import packed_linear_reference
from cypris_kernels.paged import Tokens
from tests.support.compare import assert_lines_close
from tests.support.experts import random_experts, random_router
from tests.support.lora import in_float32, random_slots, selection_of
from tests.support.mamba import runs_of, scan_inputs, scan_weights, stale_state
from tests.support.packed import MXFP4, name_of, random_packed
from tests.support.paged import padded, paged_step

ON_GPU = torch.cuda.is_available()
COUNTS = (1, 3, 16, 24, 64, 100, 200, 400, 700) if ON_GPU else (1, 17)
TOKENS = 2100 if ON_GPU else 70
GPTQ = {"bits": 4, "shift": "zeros"}


@pytest.fixture(autouse=True)
def invariant():
    invariance.require(True)
    yield
    invariance.require(False)


def assert_same_bits(got, expected, case):
    if ON_GPU:
        assert torch.equal(got, expected), f"{case}: {int((got != expected).sum())} of {got.numel()} values differ"
    else:
        assert_lines_close(got, expected)


def among_any_tokens(compute):
    """`compute` takes the indices of a step's tokens. Returns its result for all of them.

    Another order of a sum changes only about one value of 16 bits in 10,000, so small steps are repeated.
    """
    whole = compute(torch.arange(TOKENS))
    for count in COUNTS:
        for some in torch.randperm(TOKENS)[: max(count, 192 * ON_GPU) // count * count].split(count):
            assert_same_bits(compute(some), whole[some], f"{count} tokens")
    return whole


def check_linear(outputs, inputs, gated, with_bias, dtype):
    x, weight = torch.randn(TOKENS, inputs).to(dtype), (torch.randn(outputs, inputs) / inputs**0.5).to(dtype)
    bias = torch.randn(outputs).to(dtype) if with_bias else None
    whole = among_any_tokens(lambda some: linear_triton(x[some], weight, bias, gated))
    assert_lines_close(whole, linear_reference(x.float(), weight.float(), bias.float() if with_bias else None, gated))


@pytest.mark.parametrize(("outputs", "inputs", "gated"), [(96, 256, True), (101, 100, False)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_linear(outputs, inputs, gated, dtype, any_card):
    check_linear(outputs, inputs, gated, True, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("outputs", "inputs", "gated", "with_bias"),
    [(4096, 14336, False, False), (28672, 4096, True, False), (4608, 3584, False, True)],
)
def test_linear_at_real_sizes(outputs, inputs, gated, with_bias, half, any_card):
    check_linear(outputs, inputs, gated, with_bias, half)


@pytest.mark.gpu
def test_without_the_mode_the_bits_do_differ(half):
    invariance.require(False)
    with pytest.raises(AssertionError, match="values differ"):
        check_linear(4096, 14336, False, False, half)


@pytest.mark.parametrize(
    "form",
    [
        GPTQ,
        {"bits": 5, "shift": "offsets", "stepped": True},
        {"bits": 4, "kind": "table", "table": tuple(range(-7, 9)), "stepped": True},
        {"bits": 8, "kind": "float8", "activation_peak": 1e4},
    ],
    ids=name_of,
)
def test_packed(form, half, any_card):
    (outputs, inputs), narrow = (4096, 4096) if ON_GPU else (64, 256), "activation_peak" in form
    weight = random_packed(outputs, inputs, inputs, inputs if narrow else 128, **form)
    x, bias = torch.randn(TOKENS, inputs).to(half), torch.randn(outputs).to(half)
    whole = among_any_tokens(lambda some: packed_linear_triton(x[some], weight, bias, True))
    if not narrow:
        assert_lines_close(whole, packed_linear_reference(x.float(), weight, bias.float(), True))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "forms"), [("qwen3_moe", (None, None)), ("deepseek_v3", (GPTQ, GPTQ)), ("gpt_oss", (MXFP4, MXFP4))]
)
def test_experts(family, forms, half, any_card):
    router, x = random_router(family, 1024, half), torch.randn(TOKENS, 1024).to(half)
    clamp = Clamp(7.0, 1.702) if family == "gpt_oss" else None
    experts = random_experts(len(router.weight), 1024, 384, half, forms, clamp, with_bias=bool(clamp))
    among_any_tokens(lambda some: mix_experts_triton(x[some], router, experts, x[some]))


@pytest.mark.parametrize("gated", [False, True])
def test_adapters(gated, half):
    site = Site(0, 2100 if ON_GPU else 600, (64, 64))
    slots = random_slots([(site.inputs, 64)] * 2, [(16, 48), (32, 0)], half)
    x, out = (torch.randn(TOKENS, width).to(half) for width in (site.inputs, 128))
    owners = torch.randint(3, (TOKENS,))
    whole = among_any_tokens(
        lambda some: add_low_rank_triton(out[some].clone, x[some], site, selection_of(slots, owners[some]), gated)
    )
    exact = in_float32(selection_of(slots, owners))
    assert_lines_close(whole, add_low_rank_reference(out.float(), x.float(), site, exact, gated))


@pytest.mark.parametrize("transposed", [False, True])
def test_products_of_latent_heads(transposed, half):
    x, weights = torch.randn(TOKENS, 3, 96).to(half)[..., :72], torch.randn(3, 80, 72).to(half)
    weights = weights.mT if transposed else weights.mT.contiguous()

    def multiply(some):
        out = torch.zeros(len(some), 3, 88, dtype=half)
        multiply_heads_triton(out[..., :80], x[some], weights)
        assert not out[..., 80:].any()
        return out[..., :80]

    assert_lines_close(among_any_tokens(multiply), torch.einsum("thi,hio->tho", x.float(), weights.float()))


ATTENTIONS = {
    "llama": ((32, 8, 128), {"page_size": 64}),
    "small heads and pages": ((9, 3, 64), {"dtype": torch.float16}),
    "a window, sinks and a cap": ((8, 4, 256), {"page_size": 64, "window": 150, "soft_cap": 30.0}),
    "float8": ((8, 2, 128), {"page_size": 64, "float8": torch.float8_e4m3fn}),
    "float32": ((4, 4, 64), {"dtype": torch.float32}),
    "latent": ((16, 1, 576), {"page_size": 64, "rotary": 64}),
    "latent in float8": ((16, 1, 576), {"page_size": 64, "rotary": 64, "float8": torch.float8_e4m3fn}),
}


@pytest.mark.parametrize("case", ATTENTIONS if ON_GPU else ["small heads and pages"])
def test_attention_in_one_run_in_several_and_token_by_token(case, half, any_card):
    (shape, options), length = ATTENTIONS[case], 1300 if ON_GPU else 80
    options = {"dtype": half} | options
    soft_cap = options.pop("soft_cap", None)
    step = paged_step([(length, length)], *shape, **options)
    sinks, planner = (
        torch.randn(shape[0]).to(half) if soft_cap else None,
        WorkPlanner(heads_of(step.queries, step.cache)),
    )

    def attend(firsts, counts):
        """Runs that may leave gaps, or single tokens."""
        firsts, counts = np.array([firsts, counts], np.int32)
        starts, rows = counts.cumsum(dtype=np.int32) - counts, np.zeros_like(counts)
        positions = torch.cat([torch.arange(first, first + count) for first, count in zip(firsts, counts, strict=True)])
        if counts.max() == 1:
            items = planner.plan_singles(starts, rows, firsts + 1, []).decode
            work = replace(step.work, decode=padded(items, planner.most_decode_items(len(rows))), prefill=None)
        else:
            items = planner.plan_runs(starts, rows, counts, firsts + counts)
            work = replace(step.work, prefill=padded(items, len(items) + 1))
        tokens = Tokens(torch.zeros_like(positions).int(), positions.int())
        return positions, paged_attention_triton(
            step.queries[positions], 0.1, tokens, step.cache, work, soft_cap, sinks
        )

    whole = attend([0], [length])[1]
    assert_lines_close(whole, paged_attention_reference(step.queries, 0.1, step.tokens, step.cache, soft_cap, sinks))
    singles = range(0, length, 1 if ON_GPU else 13)
    steps = [(some, [1] * len(some)) for some in (singles, singles[-1:], singles[::50])]
    for firsts, counts in [([0, 7, 64], [7, 57, length - 64]), *steps]:
        positions, out = attend(firsts, counts)
        assert_same_bits(out, whole[positions], f"{len(counts)} runs")


@pytest.mark.gpu
def test_mamba_in_any_chunks(half):
    channels, length = 1024, 120
    inputs, weights = scan_inputs(length, channels, 16, half), scan_weights(channels, 16, half)
    filters = torch.randn(channels, 4).to(half)

    def in_chunks(counts):
        state, results = stale_state(1, 19 * channels, 8, 2**12, 0), []
        for positions in torch.arange(length).int().split(counts):
            own, runs = ScanInputs(*(part[positions] for part in inputs)), runs_of({0: len(positions)})
            x = convolve_triton(own.x, filters, filters[:, 0].contiguous(), positions, state.after(16 * channels), runs)
            results.append(selective_scan_triton(own._replace(x=x), weights, positions, state, runs))
        return torch.cat(results)

    whole = in_chunks(length)
    for counts in (1, [3, 1, 50, 66]):
        assert_same_bits(in_chunks(counts), whole, f"chunks of {counts}")
