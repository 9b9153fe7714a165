"""A step's inputs: laid out on the host, sent in one copy to a buffer whose address the graphs know."""

from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from cypris_kernels.attention.tiles import Heads
from cypris_kernels.attention.work import ITEM_FIELDS, DecodeWork, Ints, Work, WorkPlanner
from cypris_kernels.paged import Tokens
from cypris_proto.description import Sizes
from cypris_proto.worker_messages import Step
from cypris_workers.runner.rows import Rows
from cypris_workers.runner.transfer import upload

Array = TypeVar("Array")

ALIGNMENT = 4  # Elements. Triton would compile another variant for a pointer that is not 16-byte aligned.


class ForwardShape(NamedTuple):
    tokens: int
    has_runs: bool  # Whether any row has several tokens.


class _Fields(NamedTuple, Generic[Array]):
    token_rows: Array
    token_offsets: Array  # From the row's length before this step.
    token_advances: Array  # What the token adds to its row's length: the first of a run adds the whole run.
    sample_rows: Array
    sample_tokens: Array  # The index of the token whose logits are sampled.
    decode_items: Array
    prefill_items: Array


class StepInputs:
    def __init__(self, sizes: Sizes, heads: Heads, window: int, rows: Rows) -> None:
        """No layer attends to more than `window` positions."""
        self._rows, self._planner = rows, WorkPlanner(heads)
        self._window = window
        self.most_sequences = min(sizes.rows, sizes.step_tokens)
        decode_items = self._planner.most_decode_items(self.most_sequences)
        prefill_items = self._planner.most_prefill_items(sizes.step_tokens, self.most_sequences)
        lengths = [sizes.step_tokens] * 3 + [self.most_sequences] * 2
        lengths += [ITEM_FIELDS * decode_items, ITEM_FIELDS * prefill_items]
        spans, end = [], 0
        for length in lengths:
            spans.append(slice(end, end + length))
            end += -(-length // ALIGNMENT) * ALIGNMENT

        device = rows.tokens.device
        self._host_buffer = np.zeros(end, np.int32)
        self._device_buffer = torch.zeros(end, dtype=torch.int32, device=device)
        self._host: _Fields[Ints] = _Fields(*(self._host_buffer[span] for span in spans))
        self._device: _Fields[Tensor] = _Fields(*(self._device_buffer[span] for span in spans))
        self._host.token_rows[:] = self._host.sample_rows[:] = rows.padding_row
        self._all_padding = self._host_buffer.copy()
        self._arrivals = torch.zeros(decode_items, heads.kv, dtype=torch.int32, device=device)
        upload(self._host_buffer, self._device_buffer)

    def upload(self, step: Step) -> ForwardShape:
        """Call after the rows have taken in the step. Returns the shape before padding."""
        host = self._host
        self._host_buffer[:] = self._all_padding
        rows, counts = np.array(step.rows, np.int32), np.array(step.counts, np.int32)
        ends = counts.cumsum(dtype=np.int32)
        starts, total, lengths = ends - counts, int(ends[-1]), self._rows.length_bounds[rows]
        host.token_rows[:total] = rows.repeat(counts)
        host.token_offsets[:total] = np.arange(total) - starts.repeat(counts)
        host.token_advances[starts] = counts

        sampled = np.flatnonzero(step.samples)
        host.sample_rows[: len(sampled)] = rows[sampled]
        host.sample_tokens[: len(sampled)] = ends[sampled] - 1

        single, run = np.flatnonzero(counts == 1), np.flatnonzero(counts > 1)
        if len(single):
            items = self._planner.decode_items(starts[single], rows[single], lengths[single].clip(max=self._window))
            host.decode_items[: items.size] = items.ravel()
        if len(run):
            items = self._planner.prefill_items(starts[run], rows[run], counts[run], lengths[run])
            host.prefill_items[: items.size] = items.ravel()
        upload(self._host_buffer, self._device_buffer)
        return ForwardShape(total, has_runs=len(run) > 0)

    def advance(self, count: int) -> tuple[Tensor, Tokens]:
        """On the device: find the ids and positions of the step's tokens, and move the rows past them."""
        fields, rows = self._device, self._rows
        token_rows = fields.token_rows[:count]
        positions = rows.lengths.index_select(0, token_rows) + fields.token_offsets[:count]
        rows.lengths.index_add_(0, token_rows, fields.token_advances[:count])
        return rows.tokens[token_rows, positions], Tokens(token_rows, positions)

    def work(self, shape: ForwardShape) -> Work:
        decode_items = self._planner.most_decode_items(min(shape.tokens, self.most_sequences))
        decode = DecodeWork(self._device.decode_items.view(-1, ITEM_FIELDS)[:decode_items], self._arrivals)
        return Work(decode, self._device.prefill_items.view(-1, ITEM_FIELDS) if shape.has_runs else None)

    def samples(self, count: int) -> tuple[Tensor, Tensor]:
        """The rows that sample, and the index of each one's last token."""
        return self._device.sample_rows[:count], self._device.sample_tokens[:count]
