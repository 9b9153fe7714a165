"""Each row's sampling settings on the device, and the order in which they apply."""

import numpy as np
import torch
from torch import Tensor

from cypris_kernels.sampling.bias import Biases, add_bias
from cypris_kernels.sampling.penalties import IN_OUTPUT, IN_PROMPT, penalize_and_scale
from cypris_kernels.sampling.pick import GREEDY, NO_TOKEN, History, pick
from cypris_kernels.sampling.truncate import truncate
from cypris_proto.sampling import INVALID_TOKEN, MAX_LOGIT_BIASES
from cypris_proto.worker_messages import NewRow
from cypris_workers.runner.rows import Rows
from cypris_workers.runner.transfer import upload

assert NO_TOKEN == INVALID_TOKEN, "picked tokens go to the core as they are"

NO_PENALTIES = (1.0, 0.0, 0.0)
NO_TRUNCATION = (0.0, 1.0, 0.0)


class _Setting:
    """A small table with a line per row. The host's copy is the truth, and is sent whole when rows change."""

    def __init__(self, rows: Rows, neutral: object, dtype: type[np.generic]) -> None:
        self.host = np.array([neutral] * len(rows.lengths), dtype)
        self.device = torch.tensor(self.host, device=rows.lengths.device)


class Sampler:
    def __init__(self, rows: Rows, vocab_size: int) -> None:
        count, device = len(rows.lengths), rows.lengths.device
        self._scaling = _Setting(rows, (*NO_PENALTIES, 1.0), np.float32)
        self._truncation = _Setting(rows, NO_TRUNCATION, np.float32)
        self._seeds = _Setting(rows, GREEDY, np.int64)
        self._bias_counts = _Setting(rows, 0, np.int32)
        self._biases = Biases(
            self._bias_counts.device,
            torch.zeros(count, MAX_LOGIT_BIASES, dtype=torch.int32, device=device),
            torch.zeros(count, MAX_LOGIT_BIASES, dtype=torch.float32, device=device),
        )
        seen = torch.empty(count, vocab_size, dtype=torch.int32, device=device)  # Filled for rows with penalties.
        self._history = History(rows.tokens, rows.lengths, seen)

    def add(self, new_rows: list[NewRow]) -> None:
        """Call after the rows have their tokens."""
        for new in new_rows:
            row, sampling, greedy = new.row, new.sampling, new.sampling.temperature == 0
            penalties = (sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty)
            self._scaling.host[row] = (*penalties, sampling.temperature or 1.0)
            self._truncation.host[row] = NO_TRUNCATION if greedy else (sampling.top_k, sampling.top_p, sampling.min_p)
            self._seeds.host[row] = GREEDY if greedy else sampling.seed
            self._bias_counts.host[row] = len(bias := sampling.logit_bias)
            if bias:
                upload(np.array(list(bias), np.int32), self._biases.tokens[row, : len(bias)])
                upload(np.array(list(bias.values()), np.float32), self._biases.amounts[row, : len(bias)])
            if penalties != NO_PENALTIES:
                self._count_seen(new)
        for setting in (self._scaling, self._truncation, self._seeds, self._bias_counts):
            upload(setting.host, setting.device)

    def sample(self, out: Tensor, logits: Tensor, rows: Tensor) -> None:
        """Pick a token per line of logits, into `out` and onto the end of its row."""
        scores = logits.to(torch.float32, copy=True)
        add_bias(scores, rows, self._biases)
        penalize_and_scale(scores, rows, self._scaling.device, self._history.seen)
        truncate(scores, rows, self._truncation.device)
        pick(out, scores, rows, self._seeds.device, self._history)

    def _count_seen(self, new: NewRow) -> None:
        tokens = self._history.tokens[new.row, : len(new.tokens) // 4]
        output = tokens[new.prompt_len :]
        seen = self._history.seen[new.row].zero_()
        seen.index_fill_(0, tokens[: new.prompt_len].long(), IN_PROMPT)
        seen.index_add_(0, output, torch.full_like(output, IN_OUTPUT))
