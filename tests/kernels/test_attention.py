from dataclasses import replace

import pytest
import torch

from cypris_kernels import cpu
from cypris_kernels.attention import paged_attention_triton, reference, work
from cypris_kernels.attention.reference import paged_attention_reference
from cypris_kernels.cpu.layer import paged_attention_cpu
from tests.support.compare import assert_lines_close
from tests.support.paged import FLOAT8S, check_every_float8, paged_step, with_spans

SCALE = 0.3
MIXED = [(1, 1), (1, 300), (70, 70), (1, 64), (2, 130), (45, 200), (1, 65)]
# Whole prompts; spans that lie within a tile, cross several, touch and end a run; and rows without any.
SPANNED = {
    (150, 150): [(0, 150)],
    (1, 1): [(0, 1)],
    (7, 7): [(0, 7)],
    (140, 300): [(163, 168), (168, 260), (290, 300)],
    (1, 90): [],
    (20, 64): [],
}


def textbook(step, sequences, soft_cap, sinks, spans=None, ahead=None):
    """Dense attention in float64, which knows nothing of pages."""
    outputs = []
    runs = step.queries.double().split([count for count, _ in sequences])
    for queries, context, own in zip(runs, step.contexts, spans or [[]] * len(runs), strict=True):
        keys, values = context.repeat_interleave(queries.shape[1] // context.shape[2], dim=2)
        values = values[..., : step.cache.values.shape[3]]
        distance = torch.arange(len(keys) - len(queries), len(keys))[:, None] - torch.arange(len(keys))
        hidden, cached = distance < 0, len(keys) - len(queries)
        for start, end in own:
            hidden[start - cached : end - cached, start:end] = False
        hidden |= (distance >= (step.cache.window or len(keys))) | (-distance > (ahead or len(keys)))
        scores = torch.einsum("qhd,khd->hqk", queries, keys) * SCALE
        weights = (soft_cap * (scores / soft_cap).tanh() if soft_cap else scores).masked_fill(hidden, -torch.inf).exp()
        mass = weights.sum(-1, keepdim=True) + (0 if sinks is None else sinks.double().exp()[:, None, None])
        outputs.append(torch.einsum("hqk,khd->qhd", weights / mass, values))
    return torch.cat(outputs)


def check(sequences, *shape, soft_cap=None, sinks=False, spans=None, ahead=None, **options):
    """In its span, a token sees at most so many positions `ahead`."""
    step = paged_step(sequences, *shape, **options)
    step = with_spans(step, spans) if spans else step
    if ahead:
        step.tokens = replace(step.tokens, reaches=step.tokens.reaches.minimum(step.tokens.positions + ahead))
    sinks = (4 + 2 * torch.randn(shape[0])).to(step.queries.dtype) if sinks else None
    expected = textbook(step, sequences, soft_cap, sinks, spans, ahead)
    arguments = step.queries, SCALE, step.tokens, step.cache
    assert_lines_close(paged_attention_reference(*arguments, soft_cap, sinks), expected)
    assert_lines_close(paged_attention_triton(*arguments, step.work, soft_cap, sinks), expected)
    if cpu.takes(step.queries):
        assert_lines_close(paged_attention_cpu(*arguments, soft_cap, sinks), expected)
    assert not step.work.arrivals.any()
    return step


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_size", "page_size"),
    [(8, 2, 128, 64), (9, 3, 64, 16), (2, 2, 80, 32), (7, 1, 120, 128), (2, 1, 256, 64), (32, 1, 8, 16)],
)
def test_mixed_step(heads, kv_heads, head_size, page_size, half, any_card):
    check(MIXED, heads, kv_heads, head_size, half, page_size=page_size)


def test_float32(monkeypatch):
    monkeypatch.setattr(reference, "MASK_ELEMENTS", 3000)  # The reference then takes prompts in pieces.
    check(MIXED, 4, 2, 64, torch.float32)


@pytest.mark.parametrize(("window", "page_size"), [(1, 16), (24, 16), (150, 64)])
def test_sliding_window_never_reads_what_lies_before_it(window, page_size, half):
    check([*MIXED, (40, 500)], 4, 2, 32, half, page_size=page_size, window=window)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_size", "options"),
    [
        (16, 2, 64, {"sinks": True, "window": 24}),
        (2, 2, 80, {"sinks": True, "soft_cap": 3.0, "slack": 1000}),
        (24, 2, 96, {"soft_cap": 50.0}),
        (12, 1, 120, {"sinks": True, "soft_cap": 5.0, "float8": torch.float8_e4m3fn}),
        (2, 1, 256, {"soft_cap": 5.0, "window": 150}),
    ],
)
def test_soft_cap_and_sinks(heads, kv_heads, head_size, options, half, any_card):
    check([(1, 1), (1, 600), (12, 12), (5, 200)], heads, kv_heads, head_size, half, page_size=64, **options)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_size", "options"),
    [
        (2, 2, 32, {}),
        (1, 1, 64, {"window": 41, "ahead": 40}),
        pytest.param(4, 1, 128, {"page_size": 64}, marks=pytest.mark.slow),
        pytest.param(3, 1, 80, {"window": 24, "soft_cap": 5.0, "sinks": True}, marks=pytest.mark.slow),
        pytest.param(2, 1, 256, {"window": 100, "page_size": 64}, marks=pytest.mark.slow),
        pytest.param(2, 1, 64, {"float8": torch.float8_e4m3fn, "page_size": 64}, marks=pytest.mark.slow),
        pytest.param(2, 1, 32, {"float8": torch.float8_e5m2, "window": 70}, marks=pytest.mark.slow),
        pytest.param(2, 1, 56, {"rotary": 8}, marks=pytest.mark.slow),
    ],
)
def test_tokens_see_to_the_end_of_their_spans(heads, kv_heads, head_size, options, half, any_card, monkeypatch):
    monkeypatch.setattr(reference, "MASK_ELEMENTS", 20000)  # Its pieces then end within spans.
    check(list(SPANNED), heads, kv_heads, head_size, half, spans=list(SPANNED.values()), **options)


def test_a_sink_counts_once_however_many_parts_there_are(monkeypatch):
    monkeypatch.setattr(work, "LEAST_SAVING", 0)
    sequences, prefixes = [(1, 260), (1, 800), (3, 9)], [([0, 1], 256)]
    assert check(sequences, 3, 1, 32, torch.float32, prefixes=prefixes, soft_cap=2.0, sinks=True).work.shared


def test_a_long_context_is_split_and_merged(half):
    step = check([(1, 2500)], 4, 1, 128, half, page_size=64)
    assert step.work.decode[0, 3] > 8


@pytest.mark.gpu
@pytest.mark.parametrize("lengths", [[1], [350], [1, 64, 65, 3000], range(100, 1380, 40)], ids=str)
@pytest.mark.parametrize(
    ("head_size", "options"),
    [(128, {"page_size": 64}), (120, {"window": 150, "sinks": True}), (80, {"page_size": 128, "slack": 1000})],
)
def test_a_few_single_tokens_alone_in_their_step(lengths, head_size, options, half):
    """On Hopper they take the deep tile, whose first positions are prefetched."""
    check([(1, length) for length in lengths], 32, 8, head_size, half, **options)


def test_lengths_on_the_host_may_be_upper_bounds(half):
    check([(1, 3), (1, 70), (5, 9)], 4, 1, 128, half, page_size=64, slack=1000)


@pytest.mark.parametrize(("heads", "kv_heads", "head_size", "page_size"), [(8, 1, 128, 64), (6, 2, 80, 16)])
def test_prefixes_are_read_together(heads, kv_heads, head_size, page_size, half, any_card):
    sequences = [(1, 1025 + 50 * index) for index in range(13)] + [(3, 20)]
    prefixes = [([0, *range(4, 13)], 1024), ([1, 3], 256)]
    step = check(sequences, heads, kv_heads, head_size, half, page_size=page_size, prefixes=prefixes)
    assert sorted(set(step.work.decode[:, 4].tolist())) == [0, 256, 1024]


def test_more_runs_than_programs(half):
    check([(2, 2 + length) for length in range(20)], 4, 1, 128, half, page_size=64)


@pytest.mark.parametrize("float8", FLOAT8S)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_size", "page_size", "window"),
    [(8, 2, 128, 64, None), (6, 2, 64, 16, 24), (7, 1, 120, 128, None), (2, 1, 256, 64, 150), (4, 1, 6, 32, None)],
)
def test_float8_cache(heads, kv_heads, head_size, page_size, window, float8, half, any_card):
    sequences = [(1, 1), (1, 700), (20, 20), (35, 200)]
    check(sequences, heads, kv_heads, head_size, half, page_size=page_size, window=window, float8=float8)


@pytest.mark.parametrize("float8", FLOAT8S)
def test_float8_prefixes(float8, half, any_card, monkeypatch):
    monkeypatch.setattr(work, "LEAST_SAVING", 0)
    sequences, prefixes = [(1, 260), (1, 300)], [([0, 1], 256)]
    assert check(sequences, 8, 2, 128, half, page_size=64, prefixes=prefixes, float8=float8).work.shared


@pytest.mark.parametrize("float8", FLOAT8S)
@pytest.mark.parametrize("count", [1, 2])
def test_every_code_of_a_float8_cache(float8, count, any_card):
    check_every_float8(
        lambda step: paged_attention_triton(step.queries, SCALE, step.tokens, step.cache, step.work), float8, count
    )


@pytest.mark.parametrize(
    ("heads", "latent", "rotary", "page_size", "float8"),
    [(16, 512, 64, 64, None), (35, 48, 8, 16, None), (32, 512, 64, 16, FLOAT8S[0]), (3, 24, 4, 32, FLOAT8S[1])],
)
def test_latent_cache(heads, latent, rotary, page_size, float8, half, any_card, monkeypatch):
    monkeypatch.setattr(work, "LEAST_SAVING", 0)
    sequences, prefixes = [(1, 130), (1, 600), (1, 1), (5, 5), (3, 70)], [([0, 1], 128)]
    options = {"page_size": page_size, "prefixes": prefixes, "float8": float8, "rotary": rotary}
    step = check(sequences, heads, 1, latent + rotary, half, **options)
    assert step.work.shared and step.work.decode[0, 3] > 1


@pytest.mark.gpu
def test_a_full_card_of_latents(half):
    sequences = [(1, 1 + 37 * index % 1000) for index in range(60)] + [(1, 3000), (300, 1000)]
    check(sequences, 128, 1, 576, half, page_size=64, rotary=64)


@pytest.mark.gpu
@pytest.mark.parametrize("float8", [None, torch.float8_e4m3fn])
def test_a_full_card_gives_the_same_bits_every_time(float8, half):
    sequences = [(1, 1 + 37 * index % 3000) for index in range(250)] + [(1, 16000), (1500, 5000)]
    step = check(sequences, 32, 8, 128, half, page_size=64, float8=float8)
    first, *others = (
        paged_attention_triton(step.queries, SCALE, step.tokens, step.cache, step.work) for _ in range(50)
    )
    assert all(torch.equal(first, other) for other in others)
