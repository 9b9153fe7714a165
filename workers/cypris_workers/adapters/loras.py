"""The device's slots for LoRA adapters, and each row's choice among them."""

import torch
from torch import Tensor

from cypris_kernels.lora import select
from cypris_kernels.lora.gpu import line_bytes
from cypris_kernels.lora.grouping import TALL
from cypris_kernels.lora.slots import NO_TOKEN, Selection, Slots
from cypris_proto.description import Buffer
from cypris_workers.adapters.slot_layout import SlotContents, SlotLayout
from cypris_workers.layers.costs import Costs
from cypris_workers.runner.state.tables import Table

LAUNCHES_AT_THE_ENDS = 12  # To group the tokens, and for the embedding or the head.


class LoraSlots:
    def __init__(self, layout: SlotLayout, count: int, vocab_size: int, dtype: torch.dtype) -> None:
        self.layout, self._count, self._vocab_size, self._dtype = layout, count, vocab_size, dtype
        vocabulary, listed = vocab_size + layout.extra, 4 * (3 * layout.entries + 2 * layout.extra)
        fixed = count * layout.elements * dtype.itemsize + (count + 1) * listed + 4 * vocabulary
        self.memory = Buffer(fixed, per_row=8)
        line = max(line_bytes(site, layout.most_rank) for site in layout.sites.values())
        logits = vocabulary * (dtype.itemsize + 1)  # Widened, and their mask.
        scratch = Buffer((count + 1) * TALL * line, per_step_token=line, per_sampling_row=logits)
        self.costs = Costs(scratch, 2 * len(layout.sites) + LAUNCHES_AT_THE_ENDS)
        self._vocab_sizes = [vocab_size] * count  # Of the adapter in each slot.
        self.rows: set[int] = set()  # Those that have one.

    def allocate(self, rows: int, device: torch.device) -> list[Table]:
        layout, count = self.layout, self._count
        self._slots = Slots(
            torch.empty(count, layout.elements, dtype=self._dtype, device=device),
            torch.zeros(count + 1, layout.entries, 3, dtype=torch.int32, device=device),
            torch.full((count + 1, 2, layout.extra), NO_TOKEN, dtype=torch.int32, device=device),
            layout.most_rank,
        )
        self._all_ids = torch.arange(self._vocab_size + layout.extra, dtype=torch.int32, device=device)
        self._row_slots, self._row_vocab_sizes = Table((rows,), line=count), Table((rows,), line=self._vocab_size)
        return [self._row_slots, self._row_vocab_sizes]

    def install(self, slot: int, contents: SlotContents, vocab_size: int) -> None:
        self._vocab_sizes[slot] = vocab_size
        for table, line in zip(self._slots[:3], contents, strict=True):
            line.send_to(table[slot])

    def assign(self, row: int, slot: int | None) -> None:
        if slot is None and row not in self.rows:
            return
        (self.rows.discard if slot is None else self.rows.add)(row)
        self._row_slots.write(row, self._count if slot is None else slot)
        self._row_vocab_sizes.write(row, self._vocab_size if slot is None else self._vocab_sizes[slot])

    def select(self, rows: Tensor) -> Selection:
        return select(self._slots, self._row_slots.device, rows)

    def close_vocabularies(self, logits: Tensor, rows: Tensor) -> Tensor:
        """In place: no line can pick a token that its adapter does not have."""
        return logits.masked_fill_(self._all_ids >= self._row_vocab_sizes.device[rows, None], -torch.inf)
