"""Grammars through the runner: a mask belongs to its own request, wherever and whenever that runs."""

import string
from queue import SimpleQueue

import psutil
import pytest
import torch
from msgspec.structs import replace

from cypris.grammar import lark, texts
from cypris_proto.sampling import Ban, Sampling
from cypris_proto.worker_messages import MATCHERS_LOST, Prepare, Prepared
from cypris_workers.grammars.remote import RemoteMatchers
from cypris_workers.random_checkpoint.tokenizer import make_tokens
from cypris_workers.sampling.grammar_masks import ALL_BANNED
from tests.support.grammars import COSTLY_TO_FOLLOW, as_grammar
from tests.support.loaded import open_loader
from tests.support.local_engine import SMALL, LocalEngine, RanksEngine
from tests.support.models import VOCAB, reference_logprobs, write_tiny_model

PROMPT, END, TOKENS = list(range(10, 40)), 1, make_tokens(VOCAB)
LETTERS, DIGITS = ([TOKENS.index(each) for each in kind] for kind in (string.ascii_lowercase, string.digits))
ALTERNATING = as_grammar(texts.regex(r"([a-z]\d){20}", "regex"))
NUMBER = as_grammar(texts.regex(r"\d{5}", "regex"))
MIXED = [
    Sampling(seed=1, grammar=ALTERNATING),
    Sampling(seed=2, top_k=20),
    Sampling(seed=3, grammar=NUMBER, banned_tokens=DIGITS[2:]),
    Sampling(seed=4, grammar=ALTERNATING, temperature=2, top_p=0.9, repetition_penalty=1.3),
    Sampling(seed=5, banned_tokens=[8]),
    Sampling(temperature=0, grammar=ALTERNATING, logit_bias={END: 100.0}),
    Sampling(seed=6, allowed_tokens=LETTERS),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("model")


@pytest.fixture(scope="module")
def reference(folder):
    return write_tiny_model(folder)


def prepared(engine, folder):
    reports = SimpleQueue()
    for runner in getattr(engine, "runners", None) or [engine.runner]:
        runner.prepare(Prepare([ALTERNATING], [], open_loader(folder).text()), reports.put)
    assert reports.get(timeout=120) == Prepared(ALTERNATING.name, None)
    return engine


@pytest.fixture(scope="module")
def engine(folder, reference):
    return prepared(LocalEngine(folder, dtype="float32"), folder)


@pytest.fixture(scope="module")
def alone(engine):
    return [engine.generate([PROMPT], 45, sampling)[0].tokens for sampling in MIXED]


def test_a_greedy_row_takes_the_best_token_that_its_grammar_allows(alone, reference):
    output, logprobs = alone[5][len(PROMPT) :], reference_logprobs(reference, alone[5])[len(PROMPT) - 1 :]
    choices = [LETTERS, DIGITS] * 20 + [[END]] * 5
    assert output == [ids[line[torch.tensor(ids)].argmax()] for line, ids in zip(logprobs, choices, strict=True)]


def test_bans_apply_beside_a_grammar_and_no_mask_outlives_its_request(alone, folder):
    assert set(alone[2][len(PROMPT) :][:5]) <= set(DIGITS[:2])
    fresh = LocalEngine(folder, dtype="float32")
    for sampling, tokens in zip(MIXED, alone, strict=True):
        assert sampling.grammar or fresh.generate([PROMPT], 45, sampling)[0].tokens == tokens


def test_neighbours_and_preemption_do_not_change_a_stream(alone, folder):
    cramped = prepared(LocalEngine(folder, replace(SMALL, pages=8, step_tokens=7), dtype="float32"), folder)
    assert [result.tokens for result in cramped.generate([PROMPT] * len(MIXED), 45, MIXED)] == alone
    assert cramped.scheduler.preemptions


@pytest.mark.parametrize(("tensor", "stages"), [(2, 1), (2, 2)])
def test_several_ranks_give_the_same_tokens(alone, folder, tensor, stages):
    if torch.cuda.is_available():
        pytest.skip("these ranks run on the CPU, which rounds unlike the card")
    ranks = prepared(RanksEngine(folder, tensor, stages, dtype="float32", device="cpu"), folder)
    assert [result.tokens for result in ranks.generate([PROMPT] * len(MIXED), 45, MIXED)] == alone


def test_steps_without_a_grammar_do_not_involve_the_matchers(engine, alone, monkeypatch):
    engine.generate([PROMPT] * SMALL.rows, 2, MIXED[0])
    monkeypatch.delattr(RemoteMatchers, "fill")
    monkeypatch.setattr("cypris_workers.sampling.sampler.run_chains", None)
    assert engine.generate([PROMPT], 45, MIXED[1])[0].tokens == alone[1]


def test_a_grammar_that_cannot_go_on_fails_only_its_request(engine, alone):
    failing = {
        "too costly to follow at output position": Sampling(grammar=as_grammar(lark(COSTLY_TO_FOLLOW, "lark"))),
        "no token can continue the grammar": Sampling(grammar=as_grammar(texts.regex(r"[^\s\S]", "regex"))),
        ALL_BANNED: Sampling(grammar=NUMBER, bans=[Ban(DIGITS, start=3)]),
    }
    *failed, good = engine.generate([PROMPT] * 4, 45, [*failing.values(), MIXED[0]])
    assert all(cause in result.error for cause, result in zip(failing, failed, strict=True))
    assert good.tokens == alone[0]


def test_the_matchers_death_fails_only_the_rows_with_grammars(folder, alone):
    others = set(psutil.Process().children())
    engine = prepared(LocalEngine(folder, dtype="float32"), folder)
    (matchers,) = set(psutil.Process().children()) - others
    matchers.kill()
    lost, plain = engine.generate([PROMPT] * 2, 45, MIXED[:2])
    assert (lost.error, plain.tokens) == (MATCHERS_LOST, alone[1])
    assert engine.generate([PROMPT], 45, MIXED[0])[0].tokens == alone[0]
