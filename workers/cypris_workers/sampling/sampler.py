"""Each row's sampling settings on the device, and the order in which they apply."""

import numpy as np
import torch
from torch import Tensor

from cypris_kernels.sampling.bias import Biases, add_bias
from cypris_kernels.sampling.chain import run_chains
from cypris_kernels.sampling.history import IN_OUTPUT, IN_PROMPT, History
from cypris_kernels.sampling.penalties import penalize_and_scale
from cypris_kernels.sampling.pick import GREEDY, NO_TOKEN, pick
from cypris_kernels.sampling.truncate import truncate
from cypris_proto.sampling import INVALID_TOKEN, MAX_LOGIT_BIASES, Sampling
from cypris_proto.worker_messages import NewRow
from cypris_workers.runner.state.request_rows import Rows
from cypris_workers.runner.state.tables import Table
from cypris_workers.sampling.chain_links import NO_PENALTIES, NO_TRUNCATION, nearest_common, penalties_of
from cypris_workers.sampling.chain_tables import ChainTables

assert NO_TOKEN == INVALID_TOKEN, "picked tokens go to the core as they are"


class _Common:
    """The settings of the common kernels."""

    def __init__(self, rows: int) -> None:
        self._scaling = Table((rows, 4), np.float32, (*NO_PENALTIES, 1.0))
        self._truncation = Table((rows, 3), np.float32, NO_TRUNCATION)
        self._seeds = Table((rows,), np.int64, GREEDY)
        self.tables = [self._scaling, self._truncation, self._seeds]

    def write(self, row: int, sampling: Sampling, *, chained: bool = False) -> None:
        greedy, truncation = sampling.temperature == 0, (sampling.top_k, sampling.top_p, sampling.min_p)
        scaling = (*penalties_of(sampling), sampling.temperature or 1.0)
        self._scaling.write(row, (*NO_PENALTIES, 1.0) if chained else scaling)
        self._truncation.write(row, NO_TRUNCATION if greedy or chained else truncation)
        self._seeds.write(row, GREEDY if greedy else sampling.seed)

    def pick(self, out: Tensor, scores: Tensor, rows: Tensor, history: History) -> None:
        penalize_and_scale(scores, rows, self._scaling.device, history)
        truncate(scores, rows, self._truncation.device)
        pick(out, scores, rows, self._seeds.device, history)


class Sampler:
    """A row either uses the common kernels, or has a chain that takes the place of scaling and truncation."""

    def __init__(self, rows: Rows, lines: int, vocab_size: int) -> None:
        self._rows = rows
        self._bias_counts = Table((rows.count,))
        self._bias_tokens = Table((rows.count, MAX_LOGIT_BIASES))
        self._bias_amounts = Table((rows.count, MAX_LOGIT_BIASES), np.float32)
        self._seen = Table((rows.count, vocab_size))  # Kept true only for rows with penalties.
        self._common, self._guessing = _Common(rows.count), _Common(rows.count)
        self.chains = ChainTables(rows.count, lines, vocab_size)
        self.tables = [self._bias_counts, self._bias_tokens, self._bias_amounts, self._seen]
        self.tables += self._common.tables + self._guessing.tables + self.chains.tables

    def add(self, new_rows: list[NewRow]) -> None:
        for new in new_rows:
            row, sampling = new.row, new.sampling
            self._common.write(row, sampling, chained=self.chains.add(new))
            if self._rows.drafts:
                self._guessing.write(row, nearest_common(sampling))
            self._bias_counts.write(row, len(bias := sampling.logit_bias))
            if bias:
                self._bias_tokens.write(row, list(bias))
                self._bias_amounts.write(row, list(bias.values()))
            if penalties_of(sampling) != NO_PENALTIES:
                self._count_seen(new)

    def history(self, ahead: Tensor | None, uncomputed: int = 0) -> History:
        """`uncomputed` known tokens follow each row's length."""
        lengths = self._rows.lengths.device
        if uncomputed:
            lengths = lengths + uncomputed
        return History(self._rows.tokens.device, lengths, self._seen.device, ahead)

    def sample(self, out: Tensor, logits: Tensor, rows: Tensor, history: History, chained: bool) -> None:
        """Pick a token per line of logits."""
        scores = self._biased(logits, rows)
        if chained:
            run_chains(scores, rows, self.chains.on_device(), history)
        self._common.pick(out, scores, rows, history)

    def guess(self, out: Tensor, logits: Tensor, rows: Tensor, history: History) -> None:
        """From a drafter's logits. The noise is the model's, so the two agree wherever their scores are close."""
        self._guessing.pick(out, self._biased(logits, rows), rows, history)

    def _biased(self, logits: Tensor, rows: Tensor) -> Tensor:
        scores = logits.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        add_bias(scores, rows, Biases(self._bias_counts.device, self._bias_tokens.device, self._bias_amounts.device))
        return scores

    def _count_seen(self, new: NewRow) -> None:
        tokens, prompt_len = np.frombuffer(new.tokens, np.int32), new.prompt_len - new.virtual_tokens
        distinct, which = np.unique(tokens[new.virtual_tokens :], return_inverse=True)
        marks = IN_OUTPUT * np.bincount(which[prompt_len:], minlength=len(distinct))
        marks[which[:prompt_len]] |= IN_PROMPT
        self._seen.device[new.row].zero_()
        self._seen.scatter(distinct.astype(np.int64) + new.row * self._seen.shape[1], marks)
