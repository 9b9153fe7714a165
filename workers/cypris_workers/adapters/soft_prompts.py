"""The device's slots for soft prompts, and the rows that begin with one."""

import torch
from torch import Tensor

from cypris_proto.description import Buffer
from cypris_proto.errors import StartupError
from cypris_proto.worker_messages import NewRow, Step
from cypris_workers.adapters.host_copy import HostCopy
from cypris_workers.adapters.settings import check_virtual_tokens
from cypris_workers.adapters.weights import SoftPrompt
from cypris_workers.checkpoint.stored import type_name
from cypris_workers.layers.costs import Costs
from cypris_workers.runner.state.tables import Table


class SoftPromptSlots:
    costs = Costs(launches=8)

    def __init__(self, count: int, most_tokens: int, width: int, dtype: torch.dtype, *, held: bool) -> None:
        """Only the ranks with the embedding hold any."""
        assert most_tokens, "the options are settled"
        self._most_tokens, self._width, self._dtype, self._held = most_tokens, width, dtype, held
        self._lines = count * most_tokens * held
        self.memory = Buffer(self._lines * width * dtype.itemsize, per_row=8)
        self._unread: dict[int, int] = {}  # By row: the virtual tokens that no step has computed yet.

    def allocate(self, rows: int, device: torch.device) -> list[Table]:
        self._embeddings = torch.zeros(self._lines, self._width, dtype=self._dtype, device=device)
        self._spans = Table((rows, 2))  # A row's first line of the embeddings, and its virtual tokens.
        return [self._spans]

    def contents_of(self, prompt: SoftPrompt, device: torch.device) -> HostCopy:
        tokens, width = prompt.embeddings.shape
        check_virtual_tokens(tokens, self._most_tokens)
        if width != self._width:
            raise StartupError(f"its embeddings are {width} wide, and the model's are {self._width}")
        if not (values := prompt.embeddings.to(self._dtype)).isfinite().all():
            raise StartupError(f"it has embeddings that are not finite in {type_name(self._dtype)}")
        return HostCopy(values if self._held else values[:0], device)

    def install(self, slot: int, contents: HostCopy) -> None:
        contents.send_to(self._embeddings[slot * self._most_tokens :])

    def assign(self, new: NewRow, slot: int | None) -> None:
        self._spans.write(new.row, (0, 0) if slot is None else (slot * self._most_tokens, new.virtual_tokens))
        self._unread.pop(new.row, None)
        if self._held and new.computed < new.virtual_tokens:
            self._unread[new.row] = new.virtual_tokens - new.computed

    def are_read_by(self, step: Step) -> bool:
        """Once for each step. Past its virtual tokens, a row is like one of the base model."""
        if not self._unread or self._unread.keys().isdisjoint(step.rows):
            return False
        for row, count in zip(step.rows, step.counts, strict=True):
            if (left := self._unread.pop(row, 0) - count) > 0:
                self._unread[row] = left
        return True

    def soften(self, rows: Tensor, positions: Tensor, embeddings: Tensor) -> Tensor:
        first, count = self._spans.device[rows].T
        is_virtual = positions < count
        return torch.where(is_virtual[:, None], self._embeddings[first + positions * is_virtual], embeddings)
