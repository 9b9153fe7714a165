"""Computes logits, picks tokens from them and scores those, and brings the results to the host."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from cypris_kernels.sampling.drafts import REJECTED, accept, place
from cypris_proto.sampling import INVALID_TOKEN
from cypris_proto.worker_messages import NewRow, Step, StepResult
from cypris_workers.grammars.pool import MatcherPool
from cypris_workers.runner.launching.transfer import download
from cypris_workers.runner.pipeline import Pipeline
from cypris_workers.runner.setup import Setup
from cypris_workers.runner.state.request_rows import Rows
from cypris_workers.sampling.chain_tables import PendingMus
from cypris_workers.sampling.grammar_masks import GrammarMasks
from cypris_workers.sampling.sampler import Sampler
from cypris_workers.sampling.scores import LogitsOf, PendingScores, Scorer


class PendingOutputs(NamedTuple):
    entries: list[int]  # For each line of `picked`.
    picked: Tensor
    scores: PendingScores
    mus: PendingMus | None
    feed: Callable[[], None] | None  # To a pipeline's first stage.
    faults: dict[int, str] | None  # By line of `picked`. Each counts only if that has no token.

    def add_to(self, result: StepResult) -> None:
        if self.feed:
            self.feed()
        picked, tokens = self.picked.tolist(), result.tokens
        for entry, token in zip(self.entries, picked, strict=True):
            if token != REJECTED:
                tokens[entry].append(token)
        result.scores, result.prompt_scores = self.scores.read_sampled(picked), self.scores.read_prompts()
        if self.mus:
            result.mirostat_mus = self.mus.read()
        if self.faults:
            faults = self.faults.items()
            result.faults = {self.entries[line]: fault for line, fault in faults if picked[line] == INVALID_TOKEN}


class Outputs:
    """All ranks of the stage do the same, since logits take all of them. Only the sampling rank's results count."""

    def __init__(self, setup: Setup, rows: Rows, pipeline: Pipeline, logits_of: LogitsOf, lines: int) -> None:
        self._peers, self._rows, self._pipeline, self.logits_of = setup.peers, rows, pipeline, logits_of
        self._sampler, self._scorer = Sampler(rows, lines, setup.vocabulary), Scorer(rows, logits_of)
        self._logits = torch.empty(lines, setup.vocabulary, dtype=setup.dtype, device=setup.device)
        self._picked = torch.zeros(lines, dtype=torch.int32, device=setup.device)
        self.tables = self._sampler.tables
        self.matchers = MatcherPool(lines)
        self.masks = GrammarMasks(self.matchers, rows, self._sampler.chains.line_masks)  # Empty on the other ranks.

    def add(self, new_rows: list[NewRow]) -> None:
        self._sampler.add(new_rows)
        self._scorer.add(new_rows)
        if not self._peers.index:
            self.masks.add(new_rows)

    def needs_chains(self, step: Step) -> bool:
        return self._sampler.chains.needed_by(step)

    def guess(self, logits: Tensor, rows: Tensor, ahead: Tensor) -> None:
        """Before the forward pass, writes each row's draft that follows `ahead` others. A graph can hold this."""
        guessed, history = torch.empty_like(rows), self._sampler.history(ahead, uncomputed=1)
        self._sampler.guess(guessed, logits, rows, history)
        self._peers.broadcast(guessed)
        place(guessed, rows, history)

    def sample(
        self, hidden: Tensor, rows: Tensor, chained: bool, ahead: Tensor | None = None, adapted: bool = False
    ) -> None:
        """Takes a copy of the hidden state of each line, and how many drafts each is ahead. A graph can hold this."""
        logits, picked, history = self._logits[: len(rows)], self._picked[: len(rows)], self._sampler.history(ahead)
        logits.copy_(self.logits_of(hidden, rows if adapted else None))
        self._sampler.sample(picked, logits, rows, history, chained)
        if self._peers.width > 1 and self._peers.is_first:  # Cards of different kinds may round a draw differently.
            self._peers.broadcast(picked)
            if ahead is None:
                place(picked, rows, history)
        if ahead is not None:
            accept(picked, rows, history, self._rows.drafts)

    def finish(self, step: Step, entries: list[int], hidden: Tensor) -> PendingOutputs | None:
        """Queues the download of what was sampled, and the scores that rows ask for."""
        picked = download(self._picked[: len(entries)])
        faults = self.masks.expect(picked)
        scores = self._scorer.score(step, entries, hidden, self._logits, self._picked)
        if self._peers.index:
            return None
        mus = self._sampler.chains.mus_after(step)
        return PendingOutputs(entries, picked, scores, mus, self._pipeline.feeder(step, picked), faults)
