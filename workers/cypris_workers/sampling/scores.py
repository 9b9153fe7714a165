"""Log-probabilities of sampled and of prompt tokens, from the raw logits, for the rows that ask."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from cypris_kernels import invariance
from cypris_kernels.sampling.drafts import REJECTED
from cypris_proto.sampling import TokenScore
from cypris_proto.worker_messages import NewRow, PromptScores, Step
from cypris_workers.runner.launching.transfer import download, to_device
from cypris_workers.runner.state.request_rows import Rows

LINES_AT_ONCE = 64  # Bounds the memory: a line is as long as the vocabulary.
LOWEST_LOGPROB = -9999.0  # JSON has no infinity.
ALIGNED = 16  # Elements. Lines of a multiple of this all start at the alignment of a card's widest load.

LogitsOf = Callable[[Tensor, Tensor | None], Tensor]  # Of hidden states; with their rows, if any has an adapter.


def line_bytes(vocabulary: int, dtype: torch.dtype) -> int:
    """The scratch of scoring one line: its logits in parts and joined, their float32 copy, and the logprobs."""
    keys = 8 if invariance.required() else 0
    return vocabulary * (3 * dtype.itemsize + 8 + keys)


def _logprobs_of(logits: Tensor) -> Tensor:
    """On a card, the order in which torch sums a line depends on the alignment of its start."""
    if invariance.required() and (missing := -logits.shape[1] % ALIGNED):
        return pad(logits, (0, missing), value=-torch.inf).log_softmax(dim=1, dtype=torch.float32)[:, :-missing]
    return logits.log_softmax(dim=1, dtype=torch.float32)


def _best(logprobs: Tensor, top: int) -> tuple[Tensor, Tensor]:
    """Their values and their ids. Which of equal values torch takes, and in what order, depends on the shapes."""
    if not invariance.required() or not top:
        return logprobs.topk(top, dim=1)
    # No two keys are equal: the lower half of each is the id, and the upper one the bits of the logprob's size.
    halves = logprobs.new_empty((*logprobs.shape, 2), dtype=torch.int32)
    halves[..., 0] = torch.arange(logprobs.shape[1], dtype=torch.int32, device=logprobs.device)
    torch.abs(logprobs, out=halves.view(torch.float32)[..., 1])
    ids = halves.flatten(1).view(torch.int64).topk(top, dim=1, largest=False).indices
    return logprobs.gather(1, ids), ids


class _Lines:
    """The scores of some lines of logits, on their way to the host."""

    def __init__(self, logits: Tensor, tokens: Tensor, top: int) -> None:
        logprobs = _logprobs_of(logits)
        chosen = logprobs.gather(1, tokens.long().clamp_(min=0)[:, None])[:, 0]
        top_logprobs, top_ids = _best(logprobs, top)
        ranks = logprobs.gt_(chosen[:, None]).sum(dim=1).int() + 1  # In place, since a sum of booleans widens them all.
        self._columns = [download(column) for column in (chosen, top_ids, top_logprobs, ranks)]

    def read(self) -> list[TokenScore]:
        """A token whose logit is -inf is no alternative: it may be another adapter's."""
        chosen, top_ids, top_logprobs, ranks = (column.numpy() for column in self._columns)
        columns = np.maximum(chosen, LOWEST_LOGPROB), top_ids, np.maximum(top_logprobs, LOWEST_LOGPROB), ranks
        scores = list(map(TokenScore, *(column.tolist() for column in columns)))  # NaN stays.
        if (possible := top_logprobs != -np.inf).all():
            return scores
        return list(map(_with_top, scores, possible.sum(axis=1).tolist()))


def _with_top(score: TokenScore, top: int) -> TokenScore:
    return TokenScore(score.logprob, score.top_ids[:top], score.top_logprobs[:top], score.rank)


class _Asker(NamedTuple):
    line: int
    entry: int
    top: int


@dataclass
class PendingScores:
    """Readable once the device has finished the step. Entries are indices into `Step.rows`."""

    sampled: list[tuple[list[_Asker], _Lines]] = field(default_factory=list)
    prompts: list[tuple[int, int, _Lines]] = field(default_factory=list)  # entry, first position

    def read_sampled(self, picked: list[int]) -> dict[int, list[TokenScore]]:
        scores: dict[int, list[TokenScore]] = {}
        for askers, lines in self.sampled:
            for (line, entry, top), score in zip(askers, lines.read(), strict=True):
                if picked[line] != REJECTED:
                    scores.setdefault(entry, []).append(_with_top(score, top))
        return scores

    def read_prompts(self) -> dict[int, PromptScores]:
        scores: dict[int, PromptScores] = {}
        for entry, first, lines in self.prompts:
            scores.setdefault(entry, PromptScores(first, [])).scores.extend(lines.read())
        return scores


class Scorer:
    def __init__(self, rows: Rows, logits_of: LogitsOf) -> None:
        self._rows, self._logits_of = rows, logits_of
        self._sampled_top: dict[int, int] = {}  # By row.
        self._prompts: dict[int, tuple[int, int, bool]] = {}  # By row: top, the prompt's length, with adapters.

    def add(self, new_rows: list[NewRow]) -> None:
        for new in new_rows:
            self._sampled_top.pop(new.row, None)
            self._prompts.pop(new.row, None)
            if new.sampling.logprobs is not None:
                self._sampled_top[new.row] = new.sampling.logprobs
            if new.sampling.prompt_logprobs is not None:
                adapted = bool(new.adapter) or invariance.required()  # As the steps are, if there can be adapters.
                self._prompts[new.row] = (new.sampling.prompt_logprobs, new.prompt_len, adapted)

    def score(self, step: Step, entries: list[int], hidden: Tensor, logits: Tensor, picked: Tensor) -> PendingScores:
        """hidden has a line per token of the step; entries, logits and picked go by lines of logits."""
        pending = PendingScores()
        if not self._sampled_top.keys().isdisjoint(step.rows):
            self._score_sampled(step, entries, logits, picked, pending)
        if not self._prompts.keys().isdisjoint(step.rows):
            self._score_prompts(step, hidden, pending)
        return pending

    def _score_sampled(
        self, step: Step, entries: list[int], logits: Tensor, picked: Tensor, pending: PendingScores
    ) -> None:
        tops = (self._sampled_top.get(step.rows[entry]) for entry in entries)
        asking = [_Asker(line, entries[line], top) for line, top in enumerate(tops) if top is not None]
        for first in range(0, len(asking), LINES_AT_ONCE):
            askers = asking[first : first + LINES_AT_ONCE]
            index = to_device(np.array([asker.line for asker in askers]), logits.device)
            pending.sampled.append((askers, _Lines(logits[index], picked[index], max(asker.top for asker in askers))))

    def _score_prompts(self, step: Step, hidden: Tensor, pending: PendingScores) -> None:
        for entry, (row, own) in enumerate(zip(step.rows, hidden[: sum(step.counts)].split(step.counts), strict=True)):
            if row not in self._prompts:
                continue
            top, prompt_len, adapted = self._prompts[row]
            first = int(self._rows.length_bounds[row]) - len(own) + 1  # A token's logits score the next token.
            for start in range(first, min(first + len(own), prompt_len), LINES_AT_ONCE):
                end = min(start + LINES_AT_ONCE, first + len(own), prompt_len)
                rows = to_device(np.full(end - start, row, np.int32), hidden.device) if adapted else None
                logits = self._logits_of(own[start - first : end - first].clone(), rows)
                pending.prompts.append((entry, start, _Lines(logits, self._rows.tokens.device[row, start:end], top)))
