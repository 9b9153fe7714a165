"""The end of a step on the last stage: from hidden states to logits, tokens and scores."""

import threading
from dataclasses import dataclass
from itertools import compress

import torch
from torch import Tensor

from cypris_kernels.sampling.drafts import REJECTED, accept, place
from cypris_proto.sampling import INVALID_TOKEN
from cypris_proto.worker_messages import NewRow, Step, StepResult
from cypris_workers.grammars.pool import MatcherPool
from cypris_workers.parallel.peers import Peers
from cypris_workers.runner.launching.transfer import download
from cypris_workers.runner.setup import Setup
from cypris_workers.runner.state.request_rows import Rows
from cypris_workers.sampling.chain_tables import PendingMus
from cypris_workers.sampling.grammar_masks import Masks
from cypris_workers.sampling.logit_lines import entries_of_lines
from cypris_workers.sampling.sampler import Sampler
from cypris_workers.sampling.scores import LogitsOf, PendingScores, Scorer


@dataclass(frozen=True)
class PendingOutputs:
    row_count: int
    entries: list[int]  # For each line of `picked`.
    picked: Tensor
    scores: PendingScores
    mus: PendingMus | None
    peers: Peers
    fed: threading.Event | None
    faults: dict[int, str] | None  # By line of `picked`. Each counts only if that has no token.

    def read(self) -> StepResult:
        """Once the device has finished the step, and in the order of the steps."""
        if len(self.picked):
            self.peers.feed_back(self.picked)()
        if self.fed:
            self.fed.set()
        picked = self.picked.tolist()
        tokens: list[list[int]] = [[] for _ in range(self.row_count)]
        for entry, token in zip(self.entries, picked, strict=True):
            if token != REJECTED:
                tokens[entry].append(token)
        mus = self.mus.read() if self.mus else {}
        result = StepResult(tokens, self.scores.read_sampled(picked), self.scores.read_prompts(), mus)
        if self.faults:
            faults = self.faults.items()
            result.faults = {self.entries[line]: fault for line, fault in faults if picked[line] == INVALID_TOKEN}
        return result


class Outputs:
    """All ranks of the stage do the same, since logits take all of them. Only the sampling rank's results count."""

    def __init__(self, setup: Setup, rows: Rows, logits_of: LogitsOf, lines: int) -> None:
        self._peers, self._rows, self._logits_of = setup.peers, rows, logits_of
        self._sampler, self._scorer = Sampler(rows, lines, setup.vocabulary), Scorer(rows, logits_of)
        self._logits = torch.empty(lines, setup.vocabulary, dtype=setup.dtype, device=setup.device)
        self._picked = torch.zeros(lines, dtype=torch.int32, device=setup.device)
        self.tables = self._sampler.tables
        self.matchers = MatcherPool(lines)
        self.masks = Masks(self.matchers, rows, self._sampler.chains.line_masks)  # They stay empty on the other ranks.
        self._feeding: dict[int, threading.Event] = {}  # By row: set once its last token is on the first stage.

    def add(self, new_rows: list[NewRow]) -> None:
        self._sampler.add(new_rows)
        self._scorer.add(new_rows)
        if not self._peers.index:
            self.masks.add(new_rows)

    def needs_chains(self, step: Step) -> bool:
        return self._sampler.chains.needed_by(step)

    def await_feeding(self, step: Step) -> None:
        """Before a receive is queued. NCCL's spins on the card, and could hold up the feeding that it waits for."""
        for row in self._feeding.keys() & step.rows:
            self._feeding.pop(row).wait()

    def guess(self, logits: Tensor, rows: Tensor, ahead: Tensor) -> None:
        """Before the forward pass, writes each row's draft that follows `ahead` others. A graph can hold this."""
        guessed, history = torch.empty_like(rows), self._sampler.history(ahead, uncomputed=1)
        self._sampler.guess(guessed, logits, rows, history)
        self._peers.broadcast(guessed)
        place(guessed, rows, history)

    def note_drafts(self, step: Step) -> None:
        """Between queueing the drafting and the forward pass."""
        self.masks.note_drafts(step)

    def sample(
        self, hidden: Tensor, rows: Tensor, chained: bool, ahead: Tensor | None = None, adapted: bool = False
    ) -> None:
        """Takes a copy of the hidden state of each line, and how many drafts each is ahead. A graph can hold this."""
        logits, picked, history = self._logits[: len(rows)], self._picked[: len(rows)], self._sampler.history(ahead)
        logits.copy_(self._logits_of(hidden, rows if adapted else None))
        self._sampler.sample(picked, logits, rows, history, chained)
        if self._peers.width > 1 and self._peers.is_first:  # Cards of different kinds may round a draw differently.
            self._peers.broadcast(picked)
            if ahead is None:
                place(picked, rows, history)
        if ahead is not None:
            accept(picked, rows, history, self._rows.drafts)

    def finish(self, step: Step, hidden: Tensor) -> PendingOutputs | None:
        entries = entries_of_lines(step)
        picked = download(self._picked[: len(entries)])
        faults = self.masks.expect(picked)
        scores = self._scorer.score(step, entries, hidden, self._logits, self._picked)
        if self._peers.index:
            return None
        if fed := None if self._peers.is_first else threading.Event():
            self._feeding |= dict.fromkeys(compress(step.rows, step.samples), fed)
        mus = self._sampler.chains.mus_after(step)
        return PendingOutputs(len(step.rows), entries, picked, scores, mus, self._peers, fed, faults)
