"""Each row's sampling settings on the device, and the order in which they apply."""

import numpy as np
import torch
from torch import Tensor

from cypris_kernels.sampling.bias import Biases, add_bias
from cypris_kernels.sampling.chain import run_chains
from cypris_kernels.sampling.penalties import IN_OUTPUT, IN_PROMPT, penalize_and_scale
from cypris_kernels.sampling.pick import GREEDY, NO_TOKEN, History, pick
from cypris_kernels.sampling.truncate import truncate
from cypris_proto.sampling import INVALID_TOKEN, MAX_LOGIT_BIASES
from cypris_proto.worker_messages import NewRow
from cypris_workers.runner.chains import ChainTables
from cypris_workers.runner.links import NO_PENALTIES, NO_TRUNCATION
from cypris_workers.runner.rows import Rows
from cypris_workers.runner.tables import Table

assert NO_TOKEN == INVALID_TOKEN, "picked tokens go to the core as they are"


class Sampler:
    """A row either uses the common kernels, or has a chain that takes the place of scaling and truncation."""

    def __init__(self, rows: Rows, vocab_size: int) -> None:
        self._rows = rows
        self._scaling = Table((rows.count, 4), np.float32, (*NO_PENALTIES, 1.0))
        self._truncation = Table((rows.count, 3), np.float32, NO_TRUNCATION)
        self._seeds = Table((rows.count,), np.int64, GREEDY)
        self._bias_counts = Table((rows.count,))
        self._bias_tokens = Table((rows.count, MAX_LOGIT_BIASES))
        self._bias_amounts = Table((rows.count, MAX_LOGIT_BIASES), np.float32)
        self._seen = Table((rows.count, vocab_size))  # Kept true only for rows with penalties.
        self.chains = ChainTables(rows.count, vocab_size)
        self.tables = [table for table in vars(self).values() if isinstance(table, Table)] + self.chains.tables

    def add(self, new_rows: list[NewRow]) -> None:
        for new in new_rows:
            row, sampling, greedy = new.row, new.sampling, new.sampling.temperature == 0
            penalties = (sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty)
            chained, truncation = self.chains.add(new), (sampling.top_k, sampling.top_p, sampling.min_p)
            self._scaling.write(row, (*NO_PENALTIES, 1.0) if chained else (*penalties, sampling.temperature or 1.0))
            self._truncation.write(row, NO_TRUNCATION if greedy or chained else truncation)
            self._seeds.write(row, GREEDY if greedy else sampling.seed)
            self._bias_counts.write(row, len(bias := sampling.logit_bias))
            if bias:
                self._bias_tokens.write(row, list(bias))
                self._bias_amounts.write(row, list(bias.values()))
            if penalties != NO_PENALTIES:
                self._count_seen(new)

    def sample(self, out: Tensor, logits: Tensor, rows: Tensor, chained: bool) -> None:
        """Pick a token per line of logits, into `out` and onto the end of its row."""
        scores, seen = logits.to(torch.float32, copy=True), self._seen.device
        history = History(self._rows.tokens.device, self._rows.lengths.device, seen)
        add_bias(scores, rows, Biases(self._bias_counts.device, self._bias_tokens.device, self._bias_amounts.device))
        if chained:
            run_chains(scores, rows, self.chains.on_device(), history)
        penalize_and_scale(scores, rows, self._scaling.device, seen)
        truncate(scores, rows, self._truncation.device)
        pick(out, scores, rows, self._seeds.device, history)

    def _count_seen(self, new: NewRow) -> None:
        distinct, which = np.unique(np.frombuffer(new.tokens, np.int32), return_inverse=True)
        marks = IN_OUTPUT * np.bincount(which[new.prompt_len :], minlength=len(distinct))
        marks[which[: new.prompt_len]] |= IN_PROMPT
        self._seen.device[new.row].zero_()
        self._seen.scatter(distinct.astype(np.int64) + new.row * self._seen.shape[1], marks)
