"""A step's inputs: laid out on the host, sent in one copy to a buffer whose address the graphs know."""

import math
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from cypris_kernels.attention import work
from cypris_kernels.attention.tiles import Heads
from cypris_kernels.attention.work import Ints, SharedWork, Work, WorkPlanner
from cypris_kernels.mamba.state import RUN_FIELDS, Runs
from cypris_kernels.paged import Tokens
from cypris_proto.description import Sizes
from cypris_workers.runner.inputs.layout import Layout
from cypris_workers.runner.inputs.shared_prefixes import shared_prefixes
from cypris_workers.runner.launching.transfer import to_device, upload
from cypris_workers.runner.state.layer_groups import Grouping
from cypris_workers.runner.state.request_rows import Rows
from cypris_workers.runner.state.tables import ALIGNMENT, NOWHERE, Block, Places, Words

Array = TypeVar("Array")

CARRIED_CHANGES = 1024  # Words of the tables that the inputs can change. More take a copy and a launch of their own.
CHANGES_AT_ONCE = 2**19  # Bounds that copy: every row may get a long cached prompt in one step.


class ForwardShape(NamedTuple):
    tokens: int
    has_runs: bool  # Whether any row has several tokens.
    has_prefixes: bool = False  # Whether single tokens read a prefix together.
    adapted: bool = False


class _Fields(NamedTuple, Generic[Array]):
    changed_places: Array  # int64, in two words each.
    changed_words: Array
    token_rows: Array
    token_offsets: Array  # From the row's length before this step.
    token_advances: Array  # What the token adds to its row's length: the first of a run adds the whole run.
    sample_rows: Array
    sample_tokens: Array  # The index of the token whose logits are sampled.
    sample_ahead: Array  # The drafts before the token that they give.
    decode_items: Array
    prefill_items: Array
    shared_items: Array
    shared_members: Array
    single_runs: Array  # For recurrent layers, and empty without them.
    longer_runs: Array


class StepInputs:
    def __init__(self, sizes: Sizes, heads: Heads, grouping: Grouping, rows: Rows, block: Block) -> None:
        self._rows, self._block, self._planner = rows, block, (planner := WorkPlanner(heads))
        self._widest_window = max(group.window or sizes.max_model_len for group in grouping.groups)
        self.shares_prefixes = grouping.shares_prefixes
        self._is_recurrent = bool(grouping.recurrent)
        self._most_sequences = sequences = sizes.lines
        shapes: _Fields[tuple[int, ...]] = _Fields(
            changed_places=(2 * CARRIED_CHANGES,),
            changed_words=(CARRIED_CHANGES,),
            token_rows=(sizes.step_tokens,),
            token_offsets=(sizes.step_tokens,),
            token_advances=(sizes.step_tokens,),
            sample_rows=(sequences,),
            sample_tokens=(sequences,),
            sample_ahead=(sequences,),
            decode_items=(planner.most_decode_items(sequences), work.DECODE_FIELDS),
            prefill_items=(planner.most_prefill_items(sizes.step_tokens, sequences), work.PREFILL_FIELDS),
            shared_items=(planner.most_shared_items(sequences), work.SHARED_FIELDS),
            shared_members=(sequences, work.MEMBER_FIELDS),
            single_runs=(sequences * self._is_recurrent, RUN_FIELDS),
            longer_runs=(sequences * self._is_recurrent, RUN_FIELDS),
        )
        spans, end = [], 0
        for shape in shapes:
            spans.append((slice(end, end + math.prod(shape)), shape))
            end += -(-math.prod(shape) // ALIGNMENT) * ALIGNMENT

        device = block.device
        self._host_buffer = np.zeros(end, np.int32)
        self._device_buffer = torch.zeros(end, dtype=torch.int32, device=device)
        self._host: _Fields[Ints] = _Fields(*(self._host_buffer[span].reshape(shape) for span, shape in spans))
        self._device: _Fields[Tensor] = _Fields(*(self._device_buffer[span].view(shape) for span, shape in spans))
        self._host.token_rows[:] = self._host.sample_rows[:] = rows.padding_row
        self._host.changed_places.view(np.int64)[:] = NOWHERE
        self._indices = np.arange(sizes.step_tokens + 1, dtype=np.int32)
        self._all_padding = self._host_buffer.copy()
        self._arrivals = torch.zeros(planner.most_slots(sequences), heads.groups, dtype=torch.int32, device=device)
        upload(self._host_buffer, self._device_buffer)

    def upload(self, layout: Layout) -> ForwardShape:
        """Call after all tables have taken in the step. Returns the shape before padding."""
        host = self._host
        self._host_buffer[:] = self._all_padding
        if changes := self._block.take_changes():
            self._send_changes(*changes)
        starts, ends = self._lay_out_tokens(layout)
        total = int(ends[-1])
        token_rows, offsets = host.token_rows[:total], host.token_offsets[:total]
        sampled = self._indices[:total] if layout.verifies else ends[layout.samples] - 1
        _fill(host.sample_tokens, sampled)
        _fill(host.sample_rows, token_rows[sampled])
        host.sample_ahead[: len(sampled)] = offsets if layout.verifies else layout.ahead

        if layout.as_singles:
            lengths = (layout.lengths - layout.counts + 1).repeat(layout.counts) + offsets
            shape = ForwardShape(total, False, self._plan_singles(self._indices[:total], token_rows, lengths))
        else:
            shape = ForwardShape(total, total > len(starts), self._plan_runs(starts, layout, total > len(starts)))
        if layout.firsts is not None:
            offsets += layout.firsts.repeat(layout.counts)
        upload(self._host_buffer, self._device_buffer)
        return shape

    def advance(self, count: int, earliest: int = 0) -> tuple[Tensor, Tokens]:
        """On the device: update the tables, find the step's token ids and positions, and move the rows past them."""
        fields, lengths = self._device, self._rows.lengths.device
        self._block.apply(fields.changed_places.view(torch.int64), fields.changed_words)
        token_rows = fields.token_rows[:count]
        positions = lengths.gather(0, token_rows) + fields.token_offsets[:count]
        if earliest:
            positions.clamp_(min=earliest)
        lengths.index_add_(0, token_rows, fields.token_advances[:count])
        return self._rows.tokens.device[token_rows, positions], Tokens(token_rows, positions)

    def work(self, shape: ForwardShape) -> Work:
        fields, planner, sequences = self._device, self._planner, min(shape.tokens, self._most_sequences)
        shared = SharedWork(fields.shared_items[: planner.most_shared_items(sequences)], fields.shared_members)
        return Work(
            decode=fields.decode_items[: planner.most_decode_items(sequences)],
            prefill=fields.prefill_items if shape.has_runs else None,
            shared=shared if shape.has_prefixes else None,
            slots=planner.most_slots(sequences),
            arrivals=self._arrivals,
        )

    def runs(self, shape: ForwardShape) -> Runs | None:
        if not self._is_recurrent:
            return None
        fields = self._device
        return Runs(fields.single_runs[: shape.tokens], fields.longer_runs[: shape.tokens] if shape.has_runs else None)

    def samples(self, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """For each line of logits: its row, the index of its token, and how many drafts it is ahead."""
        fields = self._device
        return fields.sample_rows[:count], fields.sample_tokens[:count], fields.sample_ahead[:count]

    def _send_changes(self, places: Places, words: Words) -> None:
        if len(words) > CARRIED_CHANGES:
            for first in range(0, len(words), CHANGES_AT_ONCE):
                pieces = (part[first : first + CHANGES_AT_ONCE] for part in (places, words))
                self._block.apply(*(to_device(piece, self._block.device) for piece in pieces))
        else:
            _fill(self._host.changed_places, places.view(np.int32))
            _fill(self._host.changed_words, words)

    def _lay_out_tokens(self, layout: Layout) -> tuple[Ints, Ints]:
        """Returns where each row's tokens start and end among those of the pass."""
        host, counts, count = self._host, layout.counts, len(layout.counts)
        if counts.max() == 1:
            host.token_rows[:count], host.token_advances[:count] = layout.rows, layout.advances
            return self._indices[:count], self._indices[1 : count + 1]
        ends = counts.cumsum(dtype=np.int32)
        starts = ends - counts
        _fill(host.token_rows, layout.rows.repeat(counts))
        _fill(host.token_offsets, self._indices[: ends[-1]] - starts.repeat(counts))
        host.token_advances[starts] = layout.advances
        return starts, ends

    def _plan_runs(self, starts: Ints, layout: Layout, has_runs: bool) -> bool:
        """And the single tokens beside them, for which it returns the same as `_plan_singles`."""
        host, rows, counts, lengths = self._host, layout.rows, layout.counts, layout.lengths
        if not (has_runs or self._is_recurrent):
            return self._plan_singles(starts, rows, lengths)
        single = counts == 1
        if self._is_recurrent:
            runs = np.array([starts, rows, counts]).T
            _fill(host.single_runs, runs[single])
            _fill(host.longer_runs, runs[~single])
        if has_runs:
            run = ~single
            _fill(host.prefill_items, self._planner.plan_runs(starts[run], rows[run], counts[run], lengths[run]))
            starts, rows, lengths = starts[single], rows[single], lengths[single]
        return len(rows) > 0 and self._plan_singles(starts, rows, lengths, beside_runs=has_runs)

    def _plan_singles(self, tokens: Ints, rows: Ints, lengths: Ints, *, beside_runs: bool = False) -> bool:
        """Returns whether any of them read a prefix together."""
        prefixes = []
        if self.shares_prefixes:
            table = self._rows.host_page_tables[0]
            prefixes = shared_prefixes(table, self._rows.page_size, rows, lengths, self._planner.alignment)
        seen = np.minimum(lengths, self._widest_window)
        plan = self._planner.plan_singles(tokens, rows, seen, prefixes, beside_runs=beside_runs)
        _fill(self._host.decode_items, plan.decode)
        if plan.shared is None or plan.members is None:
            return False
        _fill(self._host.shared_items, plan.shared)
        _fill(self._host.shared_members, plan.members)
        return True


def _fill(field: Ints, values: Ints) -> None:
    field[: len(values)] = values
