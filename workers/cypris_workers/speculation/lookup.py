"""Drafts from a row's own context: what followed its last few tokens when they last occurred."""

import numpy as np
import torch

from cypris_kernels.ngram import look_up_drafts
from cypris_proto.config import SpeculationConfig
from cypris_proto.description import DrafterDescription
from cypris_proto.worker_messages import Step
from cypris_workers.runner.launching.buckets import doubling
from cypris_workers.runner.launching.graphs import Job
from cypris_workers.runner.launching.transfer import upload
from cypris_workers.runner.state.kv_store import KVStore
from cypris_workers.speculation.drafter import Drafter, Host


class Lookup(Drafter):
    def __init__(self, options: SpeculationConfig, longest_length: int) -> None:
        self.description = DrafterDescription("ngram", longest_length=longest_length)
        self._settings = options.ngram_prompt_lookup_min, options.ngram_prompt_lookup_max, options.drafts

    def allocate(self, host: Host) -> list[KVStore]:
        self._host, self._buckets = host, doubling(min(host.sizes.rows, host.sizes.lines))
        self._wanted = torch.zeros(2, self._buckets.sizes[-1], dtype=torch.int32, device=host.block.device)
        return []

    def every_shape(self) -> list[Job]:
        return [(self._look_up, lines) for lines in self._buckets.sizes]

    def _draft(self, step: Step) -> None:
        if lines := len(step.drafts):
            wanted = np.zeros(self._wanted.shape, np.int32)
            wanted[:, :lines] = step.rows, step.drafts
            upload(wanted, self._wanted)
            self._host.graphs.run(self._look_up, self._buckets.fit(lines))

    def _look_up(self, lines: int) -> None:
        rows, counts = self._wanted[:, :lines]
        look_up_drafts(self._host.rows.tokens.device, self._host.rows.lengths.device, rows, counts, *self._settings)
