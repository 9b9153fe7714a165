"""Grammars over several lines of a step, and in adapters' tokenizers."""

import random
import string
from queue import SimpleQueue

import numpy as np
import psutil
import pytest
from msgspec.structs import replace

from cypris.grammar import lark, texts
from cypris_proto.description import TextInterface, TokenizerFiles
from cypris_proto.sampling import INVALID_TOKEN, Ban, Sampling
from cypris_proto.worker_messages import MATCHERS_LOST, Prepare, Prepared
from cypris_workers.grammars.matcher import Matcher
from cypris_workers.grammars.matchers import Matchers
from cypris_workers.grammars.messages import Line, mask_words
from cypris_workers.random_checkpoint.tokenizer import make_tokens, write_tokenizer
from cypris_workers.sampling.grammar_masks import ALL_BANNED
from tests.support.grammars import COSTLY_TO_FOLLOW, allowed_after, as_grammar
from tests.support.outputs_rig import SIZES, OutputsRig, tokens_of

VOCAB, WIDTH, END, PROMPT = 288, 352, 1, [7, 8, 9]  # Adapters may add the tokens up to the width.
TOKENS = make_tokens(WIDTH)
A, B, X, Y = map(TOKENS.index, "abxy")
DIGITS = list(map(TOKENS.index, string.digits))
ALTERNATING = as_grammar(texts.regex(r"([a-z]\d){6}", "regex"))
STOPPING = as_grammar(lark('start: head "y" /[0-9]+/\nhead[stop="b"]: /[a-c]*/', "lark"))  # llguidance cannot undo it.


def text_of(folder, vocab):
    write_tokenizer(folder, vocab)
    return TextInterface(vocab, TokenizerFiles((folder / "tokenizer.json").read_bytes(), {}, None, None), [END], {})


def prepare(rig, order):
    reports = SimpleQueue()
    rig.outputs.matchers.prepare(order, reports.put)
    return [reports.get(timeout=120) for _ in order.grammars]


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return text_of(tmp_path_factory.mktemp("text"), VOCAB)


@pytest.fixture(scope="module")
def rig(text):
    rig = OutputsRig(WIDTH)
    assert prepare(rig, Prepare([ALTERNATING], [], text)) == [Prepared(ALTERNATING.name, None)]
    return rig


def test_right_wrong_and_forbidden_drafts_give_the_tokens_of_plain_steps(rig):
    samplings = [
        Sampling(seed=1, grammar=ALTERNATING, logprobs=1),
        Sampling(seed=2, top_k=20),
        Sampling(seed=3, grammar=ALTERNATING, banned_tokens=DIGITS[2:], frequency_penalty=1),
        Sampling(seed=4, grammar=STOPPING, logit_bias={END: -9.0}),
        Sampling(seed=5, grammar=as_grammar(texts.regex(r"\d+", "regex"), min_tokens=5), logit_bias={END: 100.0}),
    ]
    prompts, rng, asked = [PROMPT] * len(samplings), random.Random(0), []
    plain = rig.generate(prompts, samplings, 20)
    assert [tokens_of(plain[row]).index(END) for row in (0, 4)] == [12, 5]

    def drafter(row, done):
        asked.append(row)
        right = tokens_of(plain[row][done:-1])[: rng.randint(0, SIZES.drafts)]
        return [rng.choice([token] * 12 + [END, A, DIGITS[0], VOCAB, WIDTH - 1]) for token in right]

    for _ in range(4):
        assert rig.generate(prompts, samplings, 20, drafter) == plain
    assert len(asked) < 0.7 * 4 * 20 * len(samplings)


def test_a_fault_counts_only_on_the_line_that_ends_a_run(rig):
    forked = as_grammar(lark(COSTLY_TO_FOLLOW.replace("option\n", 'option | "x" "b"+\n', 1), "lark"))
    avoiding, meeting = (Sampling(grammar=forked, logit_bias={token: 100.0}) for token in (B, Y))
    banned = Sampling(grammar=ALTERNATING, logit_bias={A: 100.0}, bans=[Ban(DIGITS)])
    rig.add([PROMPT] * 3, [avoiding, meeting, banned])
    result = rig.step({0: [X, Y, A, A], 1: [X, Y, A, A], 2: [A, DIGITS[0]]})
    assert (result.tokens[0], result.tokens[1][-1], result.tokens[2]) == ([X, B], INVALID_TOKEN, [A, INVALID_TOKEN])
    assert result.faults.keys() == {1, 2} and "too costly" in result.faults[1] and result.faults[2] == ALL_BANNED
    assert rig.step({0: [B, B], 1: [A], 2: []}).tokens[0] == [B] * 3


def test_no_mask_is_made_after_a_forbidden_draft_or_an_end(text, monkeypatch):
    matchers, masks, made = Matchers(text), np.zeros((9, mask_words(VOCAB)), np.int32), []
    compute = Matcher._compute
    monkeypatch.setattr(Matcher, "_compute", lambda *arguments: made.append(1) or compute(*arguments))
    grammar = as_grammar(texts.regex("ab", "regex"))
    assert not matchers.fill([Line(0, [], grammar, [A, X, B]), Line(1, [A], grammar, [B, END, END, A])], masks)
    assert len(made) == 4
    assert allowed_after(matchers, VOCAB, []) == [A]


def test_an_adapters_grammar_has_its_tokens_until_its_text_is_forgotten(rig, text, tmp_path):
    words = as_grammar(texts.regex("( [a-z]{4})+", "regex"))
    own, alike = (replace(words, name=words.name + key, text_key=key) for key in ("own", "alike"))
    adapter_texts = {"own": text_of(tmp_path, WIDTH - 9), "alike": replace(text, sampling_defaults={"top_k": 3})}
    others = set(psutil.Process().children())
    assert [report.fault for report in prepare(rig, Prepare([own, alike], [], None, adapter_texts))] == [None] * 2
    (process,) = set(psutil.Process().children()) - others

    bias = {WIDTH - 1: 100.0, WIDTH - 9: 100.0, WIDTH - 10: 80.0, VOCAB - 1: 40.0}
    samplings = [Sampling(grammar=grammar, logit_bias=bias) for grammar in (words, own, alike)]
    rig.add([PROMPT] * 3, samplings)
    expected = [[VOCAB - 1], [WIDTH - 10] * 2, [VOCAB - 1]]
    assert rig.step({row: [WIDTH - 10] for row in range(3)}).tokens == expected

    prepare(rig, Prepare([], [own.name, alike.name], None, {}, list(adapter_texts)))
    process.wait(60)
    result = rig.step({0: [], 1: [A]})
    assert (result.tokens, result.faults) == ([[VOCAB - 1], [INVALID_TOKEN]], {1: MATCHERS_LOST})
