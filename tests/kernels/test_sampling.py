import pytest
import torch
from transformers import MinPLogitsWarper, RepetitionPenaltyLogitsProcessor, TopKLogitsWarper, TopPLogitsWarper

from cypris_kernels.sampling.bias import Biases, add_bias_reference, add_bias_triton
from cypris_kernels.sampling.history import IN_OUTPUT, IN_PROMPT, History
from cypris_kernels.sampling.penalties import penalize_and_scale_reference, penalize_and_scale_triton
from cypris_kernels.sampling.pick import GREEDY, NO_TOKEN, pick_reference, pick_triton
from cypris_kernels.sampling.truncate import truncate_reference, truncate_triton

VOCAB = 128256 if torch.cuda.is_available() else 9001


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.mark.parametrize("add_bias", [add_bias_reference, add_bias_triton])
def test_bias_uses_only_the_counted_entries_of_its_own_row(add_bias):
    biases = Biases(ints([2, 0]), ints([[7, 3, 5, 5], [1, 1, 1, 1]]), torch.tensor([[1.5, -100, 9, 9], [9, 9, 9, 9]]))
    scores = torch.ones(2, 8)
    add_bias(scores, ints([1, 0]), biases)
    assert scores.tolist() == [[1] * 8, [1, 1, 1, -99, 1, 1, 1, 2.5]]


@pytest.mark.parametrize("penalize", [penalize_and_scale_reference, penalize_and_scale_triton])
def test_penalties_follow_their_formulas(penalize):
    scores = torch.randn(3, VOCAB)
    prompt, output = torch.arange(0, VOCAB, 7), torch.randint(VOCAB - 50, VOCAB, (100,))
    counts = output.bincount(minlength=VOCAB)
    seen = (IN_OUTPUT * counts).int().repeat(3, 1)
    seen[:, prompt] += IN_PROMPT
    repeated = RepetitionPenaltyLogitsProcessor(1.3)(torch.cat([prompt, output])[None], scores[:1].clone())[0]
    expected = torch.stack([(repeated - 0.5 * (counts > 0) + 0.25 * counts) / 0.7, scores[1] / 2, scores[2]])
    settings = torch.tensor([[1, 0, 0, 2], [1, 0, 0, 1], [1.3, 0.5, -0.25, 0.7]])
    penalize(scores, ints([2, 0, 1]), settings, History(ints([[0]] * 3), ints([0] * 3), seen))
    torch.testing.assert_close(scores, expected)


SETTINGS = [(0, 1, 0), (1, 1, 0), (40, 1, 0), (5000, 1, 0), (0, 0.9, 0), (0, 1e-9, 0), (0, 1, 0.05), (0, 1, 1)]
SETTINGS += [(64, 0.95, 0.05), (3000, 0.5, 0), (0, 0.8, 0.01), (0, 0.99, 0.2)]


@pytest.mark.parametrize("truncate", [truncate_reference, truncate_triton])
@pytest.mark.parametrize(("spread", "centre"), [(4, 0), (0.5, -30)])
def test_truncation_keeps_what_transformers_keeps(truncate, spread, centre):
    original = torch.randn(len(SETTINGS), VOCAB) * spread + centre
    scores = original.clone()
    truncate(scores, ints(range(len(SETTINGS))), torch.tensor(SETTINGS))
    for line, actual, (top_k, top_p, min_p) in zip(original, scores, SETTINGS, strict=True):
        expected = line[None].double()
        for warper in (TopKLogitsWarper(top_k or VOCAB), TopPLogitsWarper(top_p), MinPLogitsWarper(min_p)):
            expected = warper(None, expected)
        kept, expected_kept = actual.isfinite(), expected[0].isfinite()
        # Among many thousands of tokens, rounding may move top-p's boundary by one or two.
        assert (kept != expected_kept).sum() <= (top_p < 1) * expected_kept.sum() // 5000, (top_k, top_p, min_p)
        assert torch.equal(actual[kept], line[kept])


@pytest.mark.parametrize("truncate", [truncate_reference, truncate_triton])
def test_truncation_keeps_ties_and_survives_masked_and_broken_scores(truncate):
    scores = torch.tensor([[3, 1, 1, 0], [-torch.inf, 2, -torch.inf, -torch.inf], [1, torch.nan, 0, 0]])
    truncate(scores, ints([0, 1, 1]), torch.tensor([[2, 1, 0], [3, 0.9, 0]]))
    assert scores[:2].isfinite().tolist() == [[True, True, True, False], [False, True, False, False]]
    assert scores[2, 1].isnan()


def picked(pick, scores, seeds, positions):
    count, vocab = scores.shape
    history = History(ints([[-5] * (max(positions) + 1)] * count), ints(positions), torch.zeros(count, vocab).int())
    out = torch.empty(count, dtype=torch.int32)
    pick(out, scores.clone(), ints(range(count)), torch.tensor(seeds), history)
    assert history.tokens[range(count), positions].tolist() == out.clamp(min=0).tolist()
    assert torch.equal(history.seen, IN_OUTPUT * torch.nn.functional.one_hot(out.clamp(min=0).long(), vocab).int())
    return out.tolist()


def test_the_kernel_draws_what_the_reference_draws():
    scores, seeds = torch.randn(8, VOCAB), [GREEDY, 0, 1, 2**31, 2**32 + 1, 2**63 - 1, 7, 7]
    positions = [0, 1, 2, 3, 4, 5, 6, 700]
    scores[7] = scores[6]
    tokens = picked(pick_triton, scores, seeds, positions)
    assert tokens == picked(pick_reference, scores, seeds, positions)
    assert tokens[0] == scores[0].argmax()
    assert tokens[6] != tokens[7]


@pytest.mark.parametrize("pick", [pick_reference, pick_triton])
def test_greedy_ties_go_to_the_first_token_and_broken_lines_to_none(pick):
    scores = torch.zeros(4, VOCAB)
    scores[0, [5000, 5001, 8000]] = 1
    scores[1, 4000], scores[2, 17], scores[3] = torch.nan, torch.inf, -torch.inf
    assert picked(pick, scores, [GREEDY, GREEDY, 1, 1], [0] * 4) == [5000, NO_TOKEN, NO_TOKEN, NO_TOKEN]


@pytest.mark.parametrize("varied", ["seed", "position"])
@pytest.mark.unsanitized
def test_draws_follow_the_softmax(varied):
    draws, line = 2000, torch.tensor([2.0, 1.5, 1, 0.5, 0, -0.5, -1, -torch.inf])
    numbers, zeros = list(range(draws)), [0] * draws
    tokens = picked(
        pick_reference, line.repeat(draws, 1), *((numbers, zeros) if varied == "seed" else (zeros, numbers))
    )
    counts, expected = torch.tensor(tokens).bincount(minlength=8), draws * line.softmax(0)
    assert counts[-1] == 0
    assert ((counts - expected).square() / expected)[:-1].sum() < 22.5  # Chi-squared, 6 degrees, p = 0.001.
