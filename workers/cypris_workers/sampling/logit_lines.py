"""A step's lines of logits: one for each row that samples, followed by one for each of its drafts."""

from itertools import compress

import torch
from torch import Tensor
from torch.nn.functional import pad

from cypris_proto.worker_messages import Step


def entries_of_lines(step: Step) -> list[int]:
    """For each line, its index into `Step.rows`."""
    entries = compress(range(len(step.rows)), step.samples)
    return [entry for entry in entries for _ in range(1 + step.drafts[entry])] if step.drafts else list(entries)


def widened(logits: Tensor, width: int) -> Tensor:
    """The tokens that they lack cannot be picked."""
    missing = width - logits.shape[1]
    return pad(logits, (0, missing), value=-torch.inf) if missing else logits
