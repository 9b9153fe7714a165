"""Sampling through the runner: settings belong to their own request, wherever and whenever it runs."""

import pytest
import torch
from msgspec.structs import replace

from cypris_proto.sampling import DEFAULT_ORDER, Ban, Dry, Mirostat, Sampling
from cypris_workers.runner.inputs import step_inputs
from cypris_workers.runner.launching import transfer
from tests.support.local_engine import SMALL, LocalEngine, RanksEngine
from tests.support.models import reference_logprobs, write_tiny_model

PROMPT = list(range(10, 40))
MIXED = [
    Sampling(seed=1),
    Sampling(seed=2, temperature=1.5, top_k=20, top_p=0.9, min_p=0.02),
    Sampling(seed=3, repetition_penalty=1.5, presence_penalty=0.5, frequency_penalty=0.3),
    Sampling(seed=4, logit_bias={7: 5.0, 8: -100.0}),
    Sampling(temperature=0),
    Sampling(temperature=0, frequency_penalty=1.0),
]
CHAINED = [
    Sampling(seed=5, mirostat=Mirostat(3, 0.5, 6), banned_tokens=[8]),
    Sampling(seed=6, dry=Dry(2, 1.75, 1, 0, [12]), xtc_probability=0.5, top_k=9, allowed_tokens=list(range(20))),
    Sampling(seed=7, temperature=2, min_p=0.1, frequency_penalty=1, order=DEFAULT_ORDER[::-1], bans=[Ban([8], end=9)]),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("model")


@pytest.fixture(scope="module")
def reference(folder):
    return write_tiny_model(folder)


@pytest.fixture(scope="module")
def engine(folder, reference):
    return LocalEngine(folder, dtype="float32")


def test_neighbours_and_preemption_do_not_change_a_stream(engine, folder):
    samplings = MIXED[:2] + CHAINED + MIXED[2:]
    alone = [engine.generate([PROMPT], 60, sampling)[0].tokens for sampling in samplings]
    assert len(set(map(tuple, alone))) == len(samplings)
    cramped = LocalEngine(folder, replace(SMALL, pages=9, step_tokens=7), dtype="float32")
    assert [result.tokens for result in cramped.generate([PROMPT] * len(samplings), 60, samplings)] == alone
    assert cramped.scheduler.preemptions


def test_mirostat_goes_on_from_its_last_mu(engine, folder):
    (whole,) = engine.generate([PROMPT], 40, sampling := CHAINED[0])
    assert len(set(whole.mus)) == 40
    (rest,) = engine.generate([whole.tokens[:-20]], 20, replace(sampling, mirostat=Mirostat(3, 0.5, whole.mus[19])))
    cramped = LocalEngine(folder, replace(SMALL, pages=7), dtype="float32")
    for result in (rest, *cramped.generate([PROMPT] * 3, 40, sampling)):
        assert result.tokens == whole.tokens
        assert result.mus == pytest.approx(whole.mus[-len(result.mus) :], abs=1e-3)
    assert cramped.scheduler.preemptions


def test_chains_give_the_same_tokens_on_several_ranks(folder, reference):
    options = {"dtype": "float32", "device": "cpu"}
    engine, ranks = LocalEngine(folder, **options), RanksEngine(folder, tensor=2, stages=2, **options)
    one, several = (each.generate([PROMPT] * len(CHAINED), 12, CHAINED) for each in (engine, ranks))
    assert [(result.tokens, len(result.mus)) for result in several] == [(r.tokens, len(r.mus)) for r in one]


def test_a_row_keeps_nothing_of_the_request_before(engine):
    first = Sampling(allowed_tokens=[1, 2], bans=[Ban([1])], mirostat=Mirostat(3, 0.5, 6))
    harmless = replace(MIXED[1], banned_tokens=[0], bans=[Ban([2], start=50)])
    expected, before, *after = (engine.generate([PROMPT], 9, own)[0] for own in (MIXED[1], first, harmless, MIXED[1]))
    assert before.tokens[len(PROMPT) :] == [2] * 9
    assert [(result.tokens, result.mus) for result in after] == [(expected.tokens, [])] * 2


def test_only_steps_that_sample_a_chained_row_run_the_chains(engine, monkeypatch):
    asked, run = [], engine.runner.graphs.run
    monkeypatch.setattr(
        engine.runner.graphs, "run", lambda function, shape: (asked.append(shape), run(function, shape))
    )
    idle = Sampling(top_k=5, order=DEFAULT_ORDER[::-1], xtc_threshold=0.3, dry=Dry(0, 1.75, 2, 0, [1]))
    for sampling in (CHAINED[1], idle, MIXED[1]):
        engine.generate([PROMPT], 2, sampling)
    assert [shape.chained for shape in asked[1::2]] == [True] * 2 + [False] * 4


def test_greedy_ignores_skew_and_mirostat_but_not_xtc(engine):
    greedy = Sampling(temperature=0, logprobs=0)
    samplings = [greedy, replace(greedy, skew=3, mirostat=Mirostat(9, 1, 18), top_a=0.1)]
    samplings.append(replace(greedy, top_k=3, xtc_probability=1, xtc_threshold=0))
    results = engine.generate([PROMPT] * 3, 5, samplings)
    assert [[score.rank for score in result.scores] for result in results] == [[1] * 5, [1] * 5, [3] * 5]


def test_ranks_count_the_likelier_tokens(engine, reference):
    (result,) = engine.generate([PROMPT], 5, Sampling(temperature=3, logprobs=1, prompt_logprobs=0))
    order = reference(torch.tensor([result.tokens[:-1]])).logits[0].argsort(descending=True).tolist()
    expected = [line.index(token) + 1 for line, token in zip(order, result.tokens[1:], strict=True)]
    assert [score.rank for score in result.scores] == expected


def test_bans_that_leave_no_token_are_named(engine):
    (result,) = engine.generate([PROMPT], 5, Sampling(allowed_tokens=[1], bans=[Ban([1], start=2)]))
    assert result.tokens[len(PROMPT) :] == [1, 1]
    assert "left no token" in result.error


def test_bias_and_penalties_apply_in_order_and_leave_logprobs_alone(engine, reference):
    settings = {"repetition_penalty": 1.4, "presence_penalty": -0.7, "frequency_penalty": 0.4}
    (result,) = engine.generate([PROMPT], 60, Sampling(temperature=0, logit_bias={12: 3.0}, logprobs=2, **settings))
    logits = reference(torch.tensor([result.tokens[:-1]])).logits[0]
    for position in range(len(PROMPT), len(result.tokens)):
        line, earlier = logits[position - 1], torch.tensor(result.tokens[:position])
        line[12] += 3
        line[earlier] = torch.where(line[earlier] > 0, line[earlier] / 1.4, line[earlier] * 1.4)
        counts = earlier[len(PROMPT) :].bincount(minlength=len(line))
        assert result.tokens[position] == (line + 0.7 * (counts > 0) - 0.4 * counts).argmax()
    assert result.errors_against(reference_logprobs(reference, result.tokens)).abs().max() < 1e-3


def test_changes_too_many_for_the_steps_inputs_reach_the_device_too(engine, monkeypatch):
    expected = [result.tokens for result in engine.generate([PROMPT] * len(MIXED), 30, MIXED)]
    monkeypatch.setattr(step_inputs, "CARRIED_CHANGES", 1)
    assert [result.tokens for result in engine.generate([PROMPT] * len(MIXED), 30, MIXED[::-1])] == expected[::-1]


def test_each_request_gets_as_many_alternatives_as_it_asked_for(engine):
    results = engine.generate([PROMPT] * 3, 2, [Sampling(logprobs=0), Sampling(), Sampling(logprobs=3)])
    assert [[len(score.top_ids) for score in result.scores] for result in results] == [[0, 0], [], [3, 3]]


def test_nan_fails_one_request_and_poisons_no_page(folder, reference):
    engine = LocalEngine(folder, dtype="float32")
    greedy = Sampling(temperature=0, logit_bias={99: -100.0}, logprobs=1)
    (expected,) = engine.generate([PROMPT], 30, greedy)
    engine.model.model.embed_tokens.stack[0][99] = torch.nan
    broken, healthy = engine.generate([[99] * 40, PROMPT], 30, greedy)
    assert (broken.finish, len(broken.tokens), healthy.tokens) == ("error", 40, expected.tokens)
    engine.model.model.embed_tokens.stack[0][99] = 1
    (mended,) = engine.generate([[99] * 40], 30, greedy)
    assert (mended.finish, mended.cached_tokens) == ("length", 0)


def test_nan_in_a_prompts_scores_fails_the_request(folder, reference):
    engine = LocalEngine(folder, replace(SMALL, step_tokens=4), dtype="float32")
    engine.model.model.embed_tokens.stack[0][99] = torch.nan
    (result,) = engine.generate([[5, 99, *PROMPT]], 0, Sampling(prompt_logprobs=1))
    assert result.finish == "error" and len(result.scores) < len(PROMPT)


@pytest.mark.gpu
def test_without_pinned_memory(engine, monkeypatch):
    expected = [result.tokens for result in engine.generate([PROMPT] * len(MIXED), 30, MIXED)]
    monkeypatch.setattr(transfer, "can_pin", lambda: False)
    assert [result.tokens for result in engine.generate([PROMPT] * len(MIXED), 30, MIXED)] == expected
