"""Rows of one grammar share lexers. What one of them costs or spoils must stay within bounds."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from llguidance import LLParserLimits

from cypris.grammar import texts
from cypris_proto.description import TextInterface, TokenizerFiles
from cypris_workers.grammars import lanes, matcher, matchers, remote
from cypris_workers.grammars.messages import Compile, Line, mask_words
from cypris_workers.random_checkpoint.tokenizer import make_tokens, write_tokenizer
from tests.support.grammars import allowed_after, as_grammar

VOCAB = 512
A, B, X, Y = map(make_tokens(VOCAB).index, "abxy")
FORKED = as_grammar(texts.regex(r"xb{9}|y(\w{1,100} ?){1,100}", "regex"))  # After y, the lexer runs out of fuel.
OPEN = as_grammar(texts.regex("a+", "regex"))


def takes(monkeypatch, module, seconds):
    """Each compilation in `lanes`, or each mask in `matcher`."""
    monkeypatch.setattr(module, "time", SimpleNamespace(thread_time=itertools.cycle([0, seconds]).__next__))


@pytest.fixture
def rows(tmp_path, monkeypatch):
    write_tokenizer(tmp_path, VOCAB)
    takes(monkeypatch, lanes, 0)
    takes(monkeypatch, matcher, 0)
    files = TokenizerFiles((tmp_path / "tokenizer.json").read_bytes(), {}, None, None)
    return matchers.Matchers(TextInterface(VOCAB, files, [1], {}))


def fill(rows, lines):
    masks = np.zeros((len(lines), mask_words(VOCAB)), np.int32)
    faults = rows.fill(lines, masks)
    bits = np.unpackbits(masks.view(np.uint8), axis=1, bitorder="little")
    return [faults.get(index) or line.nonzero()[0].tolist() for index, line in enumerate(bits)]


def overrun(rows):
    allowed = allowed_after(rows, VOCAB, [Y], FORKED)
    while isinstance(allowed, list):
        allowed = allowed_after(rows, VOCAB, [A])
    assert "too costly to follow" in allowed and "lexer" in allowed


def test_an_output_that_overruns_the_lexer_fails_no_other(rows):
    assert fill(rows, [Line(row, [X, B], FORKED) for row in range(1, 17)]) == [[B]] * 16
    overrun(rows)
    assert fill(rows, [Line(row, [B] * 8) for row in range(1, 17)]) == [[1]] * 16
    assert allowed_after(rows, VOCAB, [X], FORKED) == [B]


def test_no_step_waits_for_a_costly_grammar_to_be_compiled_again(rows, monkeypatch):
    takes(monkeypatch, lanes, 1)
    assert rows.compile(Compile(FORKED, [])) is None
    later = []
    monkeypatch.setattr(threading.Thread, "start", lambda thread: later.append(thread.run))
    overrun(rows)
    assert "another output" in allowed_after(rows, VOCAB, [X], FORKED)
    (renew,) = later
    renew()
    assert allowed_after(rows, VOCAB, [X], FORKED) == [B]


def test_a_lexer_that_many_outputs_have_filled_is_replaced(rows, monkeypatch):
    monkeypatch.setattr("cypris_proto.grammars._LIMITS", LLParserLimits(max_lexer_states=100, verbose_errors=False))
    grammar = as_grammar(texts.regex("xa{70}|yb{70}", "regex"))
    for first, token in ((X, A), (Y, B)):
        assert allowed_after(rows, VOCAB, [first], grammar) == [token]
        assert [allowed_after(rows, VOCAB, [token]) for _ in range(70)] == [[token]] * 69 + [[1]]


def test_masks_may_be_slow_now_and_then_but_not_for_long(rows, monkeypatch):
    def outcomes(seconds, count):
        takes(monkeypatch, matcher, seconds)
        return [allowed_after(rows, VOCAB, [A]) for _ in range(count)]

    usual = allowed_after(rows, VOCAB, [A], OPEN)
    for _ in range(3):
        assert outcomes(0.4, 1) + outcomes(0.005, 100) == [usual] * 101
    *good, bad = outcomes(0.04, 17)
    assert good == [usual] * 16 and "masks keep taking over 10 ms" in bad
    takes(monkeypatch, matcher, 0.001)
    assert allowed_after(rows, VOCAB, [A], OPEN) == usual


def test_a_long_output_may_take_long_to_replay(rows, monkeypatch):
    takes(monkeypatch, matcher, 1)
    assert allowed_after(rows, VOCAB, [A] * 1000, OPEN) == [1, A]


def test_a_question_that_nobody_reads_has_a_deadline(monkeypatch):
    monkeypatch.setattr(remote, "HUNG_SECONDS", 1)
    ours, theirs = remote._link()
    with ours, ThreadPoolExecutor() as background, theirs:
        assert isinstance(background.submit(ours.send_bytes, bytes(2**24)).exception(60), BlockingIOError)
