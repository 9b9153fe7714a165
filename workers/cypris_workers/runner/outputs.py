"""The end of a step on the last stage: from hidden states to logits, tokens and scores."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from itertools import compress

import torch
from torch import Tensor

from cypris_proto.sampling import INVALID_TOKEN
from cypris_proto.worker_messages import NewRow, Step, StepResult
from cypris_workers.grammars.remote import RemoteMatchers
from cypris_workers.parallel.peers import Peers
from cypris_workers.runner.chains import PendingMus
from cypris_workers.runner.masks import Masks
from cypris_workers.runner.rows import Rows
from cypris_workers.runner.sampler import Sampler
from cypris_workers.runner.scores import PendingScores, Scorer
from cypris_workers.runner.setup import Setup
from cypris_workers.runner.transfer import download


@dataclass(frozen=True)
class PendingOutputs:
    samples: list[bool]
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
        picked = iter(self.picked.tolist())
        tokens = [[next(picked)] if samples else [] for samples in self.samples]
        mus = self.mus.read() if self.mus else {}
        result = StepResult(tokens, self.scores.read_sampled(), self.scores.read_prompts(), mus)
        if self.faults:
            entries = list(compress(range(len(tokens)), self.samples))
            faults = ((entries[line], fault) for line, fault in self.faults.items())
            result.faults = {entry: fault for entry, fault in faults if tokens[entry] == [INVALID_TOKEN]}
        return result


class Outputs:
    """All ranks of the stage do the same, since logits take all of them. Only the sampling rank's results count."""

    def __init__(self, setup: Setup, rows: Rows, logits_of: Callable[[Tensor], Tensor], sequences: int) -> None:
        self._peers, self._rows, self._logits_of = setup.peers, rows, logits_of
        self._sampler, self._scorer = Sampler(rows, setup.config.vocab_size), Scorer(rows, logits_of)
        self._logits = torch.empty(sequences, setup.config.vocab_size, dtype=setup.dtype, device=setup.device)
        self._picked = torch.zeros(sequences, dtype=torch.int32, device=setup.device)
        self.tables = self._sampler.tables
        self.matchers = RemoteMatchers(sequences, setup.config.vocab_size)
        self.masks = Masks(self.matchers, self._sampler.chains.masks)  # They stay empty on the other ranks.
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

    def sample(self, hidden: Tensor, rows: Tensor, chained: bool) -> None:
        """Takes a copy of a line for each row. A graph can hold this."""
        logits, picked = self._logits[: len(rows)], self._picked[: len(rows)]
        logits.copy_(self._logits_of(hidden))
        self._sampler.sample(picked, logits, rows, chained)
        if self._peers.width > 1 and self._peers.is_first:  # Cards of different kinds may round a draw differently.
            self._peers.broadcast(picked)
            self._rows.tokens.device[rows, self._rows.lengths.device[rows]] = picked.clamp(min=0)

    def finish(self, step: Step, hidden: Tensor) -> PendingOutputs | None:
        picked = download(self._picked[: sum(step.samples)])
        faults = self.masks.expect(picked)
        scores = self._scorer.score(step, hidden, self._logits, self._picked)
        if self._peers.index:
            return None
        if fed := None if self._peers.is_first else threading.Event():
            self._feeding |= dict.fromkeys(compress(step.rows, step.samples), fed)
        mus = self._sampler.chains.mus_after(step)
        return PendingOutputs(step.samples, picked, scores, mus, self._peers, fed, faults)
