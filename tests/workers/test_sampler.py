"""Sampling through the runner: settings belong to their own request, wherever and whenever it runs."""

import pytest
import torch
from msgspec.structs import replace

from cypris_proto.sampling import Sampling
from cypris_workers.runner import inputs, transfer
from tests.support.local_engine import SMALL, LocalEngine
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
    alone = [engine.generate([PROMPT], 60, sampling)[0].tokens for sampling in MIXED]
    assert len(set(map(tuple, alone))) == len(MIXED)
    cramped = LocalEngine(folder, replace(SMALL, pages=9, step_tokens=7), dtype="float32")
    assert [result.tokens for result in cramped.generate([PROMPT] * len(MIXED), 60, MIXED)] == alone
    assert cramped.scheduler.preemptions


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
    monkeypatch.setattr(inputs, "CARRIED_CHANGES", 1)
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
