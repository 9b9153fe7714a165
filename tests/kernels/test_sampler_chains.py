"""Each sampler against its formula, and against transformers where it has one, from a request's settings on."""

import math
import random

import numpy as np
import pytest
import torch
import transformers as hf

from cypris_kernels.sampling.chain import run_chains_reference, run_chains_triton
from cypris_proto.sampling import DEFAULT_ORDER, MAX_MATCH, Ban, Dry, DynamicTemperature, Mirostat, Sampling, Stage
from tests.support.chains import chain_inputs

ON_GPU = torch.cuda.is_available()
VOCAB = 128256 if ON_GPU else 8301  # More than a block.
FEW = 50

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter's numpy, on infinities.


@pytest.fixture(params=[run_chains_reference, run_chains_triton], ids=["reference", "triton"])
def apply(request):
    def run(lines, samplings, histories=None, prompt_len=1):
        scores = torch.tensor(np.broadcast_to(lines, (len(samplings), np.shape(lines)[-1])), dtype=torch.float32)
        rows, chains, history = chain_inputs(samplings, histories or [[0]] * len(samplings), len(scores[0]), prompt_len)
        request.param(scores, rows, chains, history)
        run.mus = chains.mus[rows].tolist()
        return scores.double().cpu().numpy()

    return run


def random_line(spread=3.0, vocab=VOCAB, masked=0.1):
    rng = np.random.default_rng(0)
    line = rng.normal(-5, spread, vocab).astype(np.float32).astype(float)
    return np.where(rng.random(vocab) < masked, -np.inf, line)


def softmax(line):
    weights = np.exp(line - line.max())
    return weights / weights.sum()


def entropy(p):
    return -(p[p > 0] * np.log(p[p > 0])).sum()


def warped(processor, line, tokens=(0,)):
    return processor(torch.tensor([tokens]), torch.tensor(line)[None])[0].cpu().numpy()


def assert_keeps(actual, line, expected):
    """Among thousands of tokens, rounding may move a boundary by a few."""
    kept, expected = actual > -np.inf, expected & (line > -np.inf)
    assert (kept != expected).sum() <= expected.sum() // 2000
    assert np.array_equal(actual[kept], line[kept])


def tail_free(line, z):
    ranked = np.sort(line)[::-1]
    bends = np.abs(np.diff(softmax(ranked), 2))
    dropped = np.concatenate([[False], bends.cumsum() / bends.sum() > z, [True]])
    return line >= ranked[~dropped].min()


def typical(line, mass):
    p = softmax(line)
    order = np.argsort(np.abs(np.log(p) + entropy(p)))
    return np.isin(np.arange(len(line)), order[: max(1, (p[order].cumsum() < mass).sum())])


def xtc(line, threshold):
    p = softmax(line)
    likely = (p >= threshold) & (p > 0)
    return ~likely | (p == p[likely].min(initial=1))


FILTERS = {
    "top_a": ([0.02, 1, 50], lambda line, a: softmax(line) >= min(a * softmax(line).max() ** 2, softmax(line).max())),
    "nsigma": ([0.01, 1.5], lambda line, n: line >= line.max() - n * line[line > -np.inf].std(ddof=1)),
    "epsilon_cutoff": ([3e-4, 0.99], lambda line, cutoff: warped(hf.EpsilonLogitsWarper(cutoff), line) > -np.inf),
    "eta_cutoff": ([1e-6, 2e-3, 0.99], lambda line, cutoff: warped(hf.EtaLogitsWarper(cutoff), line) > -np.inf),
    "tfs": ([0, 0.5, 0.97], tail_free),
    "typical_p": ([0, 0.2, 0.95], typical),
}


@pytest.mark.parametrize("spread", [0.5, 4])
@pytest.mark.parametrize("name", FILTERS)
def test_filters_follow_their_formulas(apply, name, spread):
    (values, formula), line = FILTERS[name], random_line(spread, VOCAB if ON_GPU or spread > 1 else 300)
    for value, actual in zip(values, apply(line, [Sampling(**{name: value}) for value in values]), strict=True):
        assert_keeps(actual, line, formula(line, value))


def test_tail_free_looks_as_deep_as_the_cut_needs(apply):
    line = random_line(6, 500)
    assert_keeps(apply(line, [Sampling(tfs=0.9999)])[0], line, expected := tail_free(line, 0.9999))
    assert line[expected].min() < line.max() - 8


def test_typical_keeps_what_transformers_keeps_but_the_token_that_reaches_the_mass(apply):
    line = random_line(vocab=500)
    ours, theirs = apply(line, [Sampling(typical_p=0.8)])[0], warped(hf.TypicalLogitsWarper(0.8), line)
    assert (ours != theirs).sum() == 1
    assert softmax(line)[ours > -np.inf].sum() < 0.8 <= softmax(line)[theirs > -np.inf].sum()


def test_xtc_leaves_the_least_likely_of_the_likely(apply):
    line, thresholds = random_line(), [0, 0.003, 0.02, 0.6]
    samplings = [Sampling(xtc_probability=1, xtc_threshold=threshold) for threshold in thresholds]
    lines = apply(line, samplings)
    for threshold, actual in zip(thresholds, lines, strict=True):
        assert_keeps(actual, line, xtc(line, threshold))
    assert lines[1].max() < lines[2].max() <= lines[3].max() == line.max()


def test_dynamic_temperature_follows_the_entropy(apply):
    line, settings = random_line(), [(0.5, 1.5, 1), (0, 2, 3), (2, 0.5, 0.5), (0.3, 0.9, 0), (0, 0.001, 1)]
    share = entropy(softmax(line)) / math.log((line > -np.inf).sum())
    actual = apply(line, [Sampling(dynamic_temperature=DynamicTemperature(*setting)) for setting in settings])
    expected = [line / max(low + (high - low) * share**exponent, 0.01) for low, high, exponent in settings]
    np.testing.assert_allclose(actual, expected, rtol=1e-4)


def test_smoothing_follows_its_polynomial(apply):
    line, settings = random_line(), [(0.3, 1), (2, 2.5), (10, 10)]
    actual = apply(line, [Sampling(smoothing_factor=f, smoothing_curve=c) for f, c in settings])
    d = line - line.max()
    expected = [line.max() - f * (3 - c) / 2 * d**2 + f * (c - 1) / 2 * d**3 for f, c in settings]
    np.testing.assert_allclose(actual, np.where(line > -np.inf, expected, line), rtol=1e-4, atol=1e-3)


def matches(history, breakers=()):
    longest = {}
    for position, token in enumerate(history):
        length = 0
        while length < min(position, MAX_MATCH) and history[position - 1 - length] == history[-1 - length]:
            if history[-1 - length] in breakers:
                break
            length += 1
        longest[token] = 0 if token in breakers else max(longest.get(token, 0), length)
    return longest


def babble(length, seed=0, words=(3, 4, 40, 41, VOCAB - 1)):
    return random.Random(seed).choices(words, k=length)


def test_dry_penalizes_tokens_by_the_length_of_the_repeat_that_they_would_continue(apply):
    cases = [
        (Dry(0.8, 1.75, 2, 0, []), babble(4500)),
        (Dry(0.8, 1.75, 2, 60, []), babble(300, 1)),
        (Dry(0.8, 1.75, 2, 0, [40, VOCAB - 1]), [*babble(900), 40, 3, 4, 3]),
        (Dry(0.8, 1.75, 0, 0, [40]), [*babble(90), 40]),
        (Dry(2, 1, 0, 0, []), [1, 2, 3, 1]),
        (Dry(1, 2, 3, 0, []), [1, 2, 3, 9, 7, 2, 3, 8, 1, 2, 3]),
        (Dry(1, 1.01, 2, 0, []), [5, 6] * 200),
        (Dry(5, 4, 2, 0, []), [7] * 3000),
        (Dry(1, 2, 1, 0, []), [7]),
    ]
    line = random_line(masked=0)
    lines = apply(line, [Sampling(dry=dry) for dry, _ in cases], [history for _, history in cases])
    for (dry, history), actual in zip(cases, lines, strict=True):
        expected = line.copy()
        for token, length in matches(history[-dry.reach :], dry.breakers).items():
            if length >= max(dry.allowed_length, 1):
                expected[token] -= min(dry.multiplier * dry.base ** (length - dry.allowed_length), 1e4)
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)
    assert (lines != line).any(axis=1).tolist() == [True, True, True, False, True, True, True, True, False]


def test_no_repeat_ngram_bans_what_transformers_bans(apply):
    cases = [(1, babble(3)), (2, babble(9)), (4, babble(300)), (6, babble(4200)), (5, [1, 1, 1, 1]), (5, [1] * 5)]
    line = random_line(masked=0)
    lines = apply(line, [Sampling(no_repeat_ngram_size=size) for size, _ in cases], [history for _, history in cases])
    expected = [warped(hf.NoRepeatNGramLogitsProcessor(size), line, history) for size, history in cases]
    assert np.array_equal(lines, expected)


def test_no_repeat_ngram_gives_way_when_nothing_else_is_left(apply):
    samplings = [Sampling(no_repeat_ngram_size=1, allowed_tokens=allowed) for allowed in ([1, 2], [1, VOCAB - 1])]
    lines = apply(np.zeros(VOCAB), samplings, [[1, 2]] * 2)
    assert [np.flatnonzero(line == 0).tolist() for line in lines] == [[1, 2], [VOCAB - 1]]


def test_masks_hold_any_number_of_tokens(apply):
    odd, banned = list(range(1, VOCAB, 2)), [0, 31, 32, 63, VOCAB - 1]
    samplings = [Sampling(allowed_tokens=odd, banned_tokens=banned), Sampling(banned_tokens=banned)]
    left = [set(np.flatnonzero(line == 0)) for line in apply(np.zeros(VOCAB), samplings)]
    assert left == [set(odd) - set(banned), set(range(VOCAB)) - set(banned)]


def test_bans_do_what_transformers_does_for_bad_words_and_min_new_tokens(apply):
    words, line, prompt = [[9], [3, 8], [4, 3, 7], [3, 3, 4, 6], [4, 3, 8]], random_line(vocab=FEW, masked=0), [0] * 4
    bans = [Ban(word[-1:], after=word[:-1]) for word in words] + [Ban([1, 2], end=3)]
    histories = [prompt + output for output in ([], [3], [4, 3], [3, 3, 4], [4, 3, 4], [5, 4, 4, 3])]
    min_tokens = hf.MinNewTokensLengthLogitsProcessor(4, 3, [1, 2], device=torch.empty(0).device)
    processors = [hf.NoBadWordsLogitsProcessor(words), min_tokens]
    expected = [warped(hf.LogitsProcessorList(processors), line, history) for history in histories]
    assert np.array_equal(apply(line, [Sampling(bans=bans)] * len(histories), histories, 4), expected)


def test_bans_count_only_the_output_and_may_be_many(apply):
    many = [Ban([token], after=[token % 7, 5]) for token in range(4096)]
    samplings = [Sampling(bans=[Ban([1], 2, 4), Ban([2], after=[5, 5])])] * 4 + [Sampling(bans=many)]
    lines = apply(np.zeros(VOCAB), samplings, [[5] * 2, [5] * 3, [5, 5, 5, 0], [0] * 5, [0, 3, 5]])
    assert [np.flatnonzero(line).tolist() for line in lines] == [[], [1, 2], [1], [], list(range(3, 4096, 7))]


def test_mirostat_cuts_at_mu_and_moves_it_by_the_surprise(apply):
    line, mus = random_line(), [10, 7, -3, 1000]
    lines = apply(line, [Sampling(mirostat=Mirostat(5, 0.25, mu), seed=seed) for seed, mu in enumerate(mus)])
    for mu, new_mu, actual in zip(mus, apply.mus, lines, strict=True):
        (token,) = np.flatnonzero(actual > -np.inf)
        kept = softmax(np.where((-np.log2(softmax(line)) <= mu) | (line == line.max()), line, -np.inf))
        assert new_mu == pytest.approx(mu - 0.25 * (-math.log2(kept[token]) - 5), abs=1e-3)


def sample_with_reference(line, samplings, histories):
    scores = torch.tensor(line).float().repeat(len(samplings), 1)
    run_chains_reference(scores, *chain_inputs(samplings, histories, len(line), 1))
    return scores.cpu()


@pytest.mark.parametrize("skew", [-1, 0.7])
@pytest.mark.unsanitized
def test_skew_raises_the_cumulative_distribution_to_a_power(skew):
    line, draws = np.array([-np.inf, 0, 1, -np.inf, 0.5, 0]), 400
    scores = sample_with_reference(line, [Sampling(skew=skew, seed=seed) for seed in range(draws)], [[0]] * draws)
    counts = scores.isfinite().sum(0).numpy()
    expected = draws * np.diff(softmax(line).cumsum() ** math.exp(skew), prepend=0)
    assert counts[line > -np.inf].sum() == draws
    assert np.nansum((counts - expected) ** 2 / expected) < 16.3  # Chi-squared, 3 degrees, p = 0.001.


@pytest.mark.unsanitized
def test_xtcs_coin_has_its_probability_and_does_not_bend_the_draw():
    sampling, histories = Sampling(xtc_probability=0.3, skew=1e-9), [[0] * length for length in range(1, 401)]
    scores = sample_with_reference(np.log([0.09, 0.6, 0.31]), [sampling] * 400, histories)
    expected = 400 * (0.7 * np.array([0.09, 0.6, 0.31]) + 0.3 * np.array([0.09, 0, 0.31]) / 0.4)
    assert ((scores.isfinite().sum(0).numpy() - expected) ** 2 / expected).sum() < 13.8  # 2 degrees, p = 0.001.


def test_the_kernel_tosses_and_draws_as_the_reference_does():
    line, skews = random_line(4), [-5, -1, -0.1, 0.1, 1, 3]
    samplings = [Sampling(skew=skew, seed=2**62 + seed) for seed, skew in enumerate(skews)]
    samplings += [Sampling(xtc_probability=0.5, xtc_threshold=0.01, seed=seed) for seed in range(6)]
    scores, histories = torch.tensor(line).float().repeat(12, 1), [[0] * length for length in range(1, 13)]
    run_chains_triton(scores, *chain_inputs(samplings, histories, VOCAB, 1))
    assert torch.equal(scores.cpu(), sample_with_reference(line, samplings, histories))
    assert len(scores[6:].amax(1).unique()) == 2


def test_each_row_has_its_own_order(apply):
    line, history = random_line(vocab=300, masked=0), [*range(0, 300, 3), 0]
    stages = {
        Stage.PENALTIES: hf.RepetitionPenaltyLogitsProcessor(1.5),
        Stage.TEMPERATURE: hf.TemperatureLogitsWarper(2.0),
        Stage.TOP_P_TOP_K: hf.LogitsProcessorList([hf.TopKLogitsWarper(60), hf.TopPLogitsWarper(0.9)]),
        Stage.MIN_P: hf.MinPLogitsWarper(0.05),
        Stage.EPSILON_CUTOFF: hf.EpsilonLogitsWarper(0.01),
        Stage.NO_REPEAT_NGRAM: hf.NoRepeatNGramLogitsProcessor(2),
    }
    settings = {"temperature": 2, "top_k": 60, "top_p": 0.9, "min_p": 0.05, "epsilon_cutoff": 0.01}
    orders = [DEFAULT_ORDER, tuple(map(Stage, (6, 5, 0, 2, 1, 3, 4, *range(7, 14)))), DEFAULT_ORDER[::-1], tuple(Stage)]
    samplings = [Sampling(repetition_penalty=1.5, no_repeat_ngram_size=2, order=order, **settings) for order in orders]
    lines = apply(line, samplings, [history] * len(orders))
    for order, actual in zip(orders, lines, strict=True):
        expected = line
        for stage in filter(stages.__contains__, order):
            expected = warped(stages[stage], expected, history)
        np.testing.assert_allclose(actual, expected, rtol=1e-5)
    assert len({tuple(actual > -np.inf) for actual in lines}) >= 3


EXTREMES = [
    {"tfs": 0, "top_a": 1, "nsigma": 1e-50},
    {"typical_p": 0, "eta_cutoff": 1e300, "epsilon_cutoff": 1},
    {"xtc_probability": 1, "xtc_threshold": 0, "skew": -5},
    {"xtc_probability": 1, "xtc_threshold": 1, "skew": 1e300, "no_repeat_ngram_size": 1},
    {"dry": Dry(1e300, 1e300, 0, 0, []), "temperature": 0.01, "nsigma": 5, "repetition_penalty": 1000},
    {"dynamic_temperature": DynamicTemperature(0, 5, 10), "smoothing_factor": 10, "smoothing_curve": 10},
    {"smoothing_factor": 1e300, "smoothing_curve": 0, "mirostat": Mirostat(0, 1e300, -1e300), "skew": -1e300},
    {"banned_tokens": [1], "bans": [Ban([1])], "temperature": 0.5, "top_k": 3, "order": DEFAULT_ORDER[::-1]},
]


@pytest.mark.parametrize("shape", ["random", "level", "one token", "nan", "infinite", "empty"])
def test_extreme_settings_leave_a_token_exactly_if_there_was_one(apply, shape):
    line = {"random": random_line(20, FEW), "level": np.zeros(FEW)}.get(shape, np.full(FEW, -np.inf))
    line[1:3] = {"one token": (-np.inf, 3), "nan": (np.nan, 3), "infinite": (np.inf, 3)}.get(shape, line[1:3])
    lines = apply(line, [Sampling(**settings) for settings in EXTREMES], [[1, 2] * 5] * len(EXTREMES))
    assert np.isfinite(lines.max(axis=1)).tolist() == [np.isfinite(line.max())] * len(EXTREMES)
    assert np.isfinite(apply.mus).all()
