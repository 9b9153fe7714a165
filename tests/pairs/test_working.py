"""Each working pair, through the real processes. PAIRS names the suite of servers: see docs/features.md."""

import json
import os
import re
from dataclasses import dataclass

import jsonschema
import pytest
import torch

from tests.pairs import table
from tests.pairs.checkpoints import LETTERS, ids_of, write_checkpoints
from tests.pairs.reference import Reference
from tests.pairs.running import DTYPE, run
from tests.pairs.servers import SUITES
from tests.pairs.table import FP8_CACHE, LORA, PP, QUANTIZATION, TP
from tests.pairs.tolerances import tolerance_of

pytestmark = pytest.mark.slow

SETUPS = SUITES[os.environ.get("PAIRS", "covering")]()


@dataclass
class Lines:
    """A reply beside the reference's logprobs, [tokens, vocabulary]."""

    reply: object
    expected: torch.Tensor

    def errors(self):
        """For each token, the largest among the logprobs that came with it."""
        pairs = zip(self.reply.scores, self.expected.tolist(), strict=True)
        return torch.tensor(
            [max(abs(score - line[token]) for token, score in scores.items()) for scores, line in pairs]
        )

    def shortfalls(self, letters):
        """For each token that is one of these, by how much the reference prefers another of them."""
        tokens = torch.tensor(self.reply.tokens)
        behind = self.expected[:, letters].amax(1) - self.expected[range(len(tokens)), tokens]
        return behind * torch.isin(tokens, torch.tensor(letters))


class Outcome:
    def __init__(self, setup, folder):
        write_checkpoints(setup, folder)
        self.setup, self.folder, self.run = setup, folder, run(setup, folder)
        self.tolerance = tolerance_of(DTYPE, has_fp8_cache=bool(setup[FP8_CACHE]))
        self.letters = ids_of(LETTERS[:-1], folder)  # Where a grammar allows a letter, it allows these.
        whole, base = Reference(setup, folder), Reference(setup, folder, without=LORA)
        self.first, self.second = (Lines(reply, whole.logprobs(reply)) for reply in (self.run.first, self.run.second))
        self.neighbour = Lines(self.run.neighbour, base.logprobs(self.run.neighbour))
        self._without = {}

    def without(self, feature):
        if feature not in self._without:
            reply = self.run.second
            self._without[feature] = Lines(reply, Reference(self.setup, self.folder, feature).logprobs(reply))
        return self._without[feature]


@pytest.fixture(scope="module")
def outcome_of(tmp_path_factory):
    """Each server starts once, even if it fails."""
    outcomes = {}

    def outcome_of(setup):
        if setup not in outcomes:
            outcomes[setup] = None
            outcomes[setup] = Outcome(setup, tmp_path_factory.mktemp("pairs"))
        assert outcomes[setup], "the server failed in its first test"
        return outcomes[setup]

    return outcome_of


def changes_the_logprobs(outcome, feature):
    """After the kill, if there was one, so that the new workers had the feature too."""
    errors = outcome.without(feature).errors()[outcome.run.tokens_at_the_kill :]
    assert not outcome.tolerance.admits(errors / 2), "a server without the feature would pass, or nearly"


def keeps_weights_packed(outcome, _):
    assert re.search(rf"Weights.* of {outcome.setup[QUANTIZATION].detail[2]}", outcome.run.log)


def has_ranks(outcome, feature):
    width, stages = (variant.detail if variant else 1 for variant in (outcome.setup[TP], outcome.setup[PP]))
    assert len(outcome.run.workers) == len(outcome.run.workers_after) == width * stages
    assert re.search(r"2 of 4 heads" if feature is TP else r"layers 0-\d", outcome.run.log)


def accepts_and_rejects_drafts(outcome, _):
    assert 0 < outcome.run.accepted < outcome.run.drafted


def follows_the_grammar(outcome, feature):
    grammar = outcome.setup[feature].detail
    for reply in (outcome.run.first, outcome.run.second):
        assert reply.finish_reason == "stop"
        if "guided_json" in grammar:
            jsonschema.validate(json.loads(reply.text), grammar["guided_json"])
        else:
            assert re.fullmatch(grammar["guided_regex"], reply.text)


def outlives_the_kill(outcome, _):
    first, second = outcome.run.first, outcome.run.second
    assert 0 < outcome.run.tokens_at_the_kill < len(second.tokens)
    assert outcome.run.workers_after and not set(outcome.run.workers) & set(outcome.run.workers_after)
    forks = [place for place, (one, other) in enumerate(zip(first.tokens, second.tokens, strict=False)) if one != other]
    if not forks:
        assert (second.text, second.finish_reason) == (first.text, first.finish_reason)
        return
    line = outcome.second.expected[place := forks[0]]
    gap = abs(line[first.tokens[place]] - line[second.tokens[place]])
    noise = max(outcome.tolerance.error, outcome.first.errors()[place], outcome.second.errors()[place])
    assert gap < 2 * noise, f"the streams part at token {place}, which is no near tie"


EVIDENCE = dict.fromkeys((FP8_CACHE, LORA, table.MOE, table.WINDOW, table.IMAGES), changes_the_logprobs) | {
    QUANTIZATION: keeps_weights_packed,
    TP: has_ranks,
    PP: has_ranks,
    table.SPECULATION: accepts_and_rejects_drafts,
    table.GRAMMARS: follows_the_grammar,
    table.RECOVERY: outlives_the_kill,
}


def cases():
    """A server's are one group of pytest-xdist's, so that only one process starts it."""
    for number, setup in enumerate(SETUPS, 1):
        for pair in setup.pairs:
            name = f"{pair[0].name} with {pair[1].name}, server{number}"
            yield pytest.param(setup, pair, id=name, marks=pytest.mark.xdist_group(f"server{number}"))


@pytest.mark.parametrize(("setup", "pair"), list(cases()))
def test_the_pair_works(setup, pair, outcome_of):
    print(setup)
    outcome = outcome_of(setup)
    for lines in (outcome.first, outcome.second, outcome.neighbour):
        assert outcome.tolerance.admits(lines.errors())
        assert outcome.tolerance.admits(lines.shortfalls(outcome.letters) / 2)
    for feature in pair:
        EVIDENCE[feature](outcome, feature)
    assert "Traceback" not in outcome.run.log
