import pytest
import torch

from cypris_kernels.attention import paged_attention_triton, reference
from cypris_kernels.attention.reference import paged_attention_reference
from tests.support.compare import assert_lines_close
from tests.support.paged import paged_step

SCALE = 0.3
MIXED = [(1, 1), (1, 300), (70, 70), (1, 64), (2, 130), (45, 200), (1, 65)]


def textbook(step, sequences):
    """Dense attention in float64, which knows nothing of pages."""
    outputs = []
    runs = step.queries.double().split([count for count, _ in sequences])
    for queries, context in zip(runs, step.contexts, strict=True):
        keys, values = context.double().repeat_interleave(queries.shape[1] // context.shape[2], dim=2)
        distance = torch.arange(len(keys) - len(queries), len(keys))[:, None] - torch.arange(len(keys))
        hidden = (distance < 0) | (distance >= (step.cache.window or len(keys)))
        scores = (torch.einsum("qhd,khd->hqk", queries, keys) * SCALE).masked_fill(hidden, -torch.inf)
        outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), values))
    return torch.cat(outputs)


def check(sequences, *shape, **options):
    step = paged_step(sequences, *shape, **options)
    expected = textbook(step, sequences)
    assert_lines_close(paged_attention_reference(step.queries, SCALE, step.tokens, step.cache), expected)
    assert_lines_close(paged_attention_triton(step.queries, SCALE, step.tokens, step.cache, step.work), expected)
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


def test_a_long_context_is_split_and_merged(half):
    step = check([(1, 2500)], 4, 1, 128, half, page_size=64)
    assert step.work.decode[0, 3] > 8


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


@pytest.mark.gpu
def test_a_full_card_gives_the_same_bits_every_time(half):
    sequences = [(1, 1 + 37 * index % 3000) for index in range(250)] + [(1, 16000), (1500, 5000)]
    step = check(sequences, 32, 8, 128, half, page_size=64)
    first, *others = (
        paged_attention_triton(step.queries, SCALE, step.tokens, step.cache, step.work) for _ in range(50)
    )
    assert all(torch.equal(first, other) for other in others)
