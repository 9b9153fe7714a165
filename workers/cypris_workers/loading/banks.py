"""The same matrix, or bias, of each of a layer's experts. Models have tens of thousands, so they are made on demand."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from cypris_kernels.packed.layout import UNUSED, Unpacked
from cypris_workers.checkpoint.sources import Weight, unpacked
from cypris_workers.checkpoint.stored import Stored
from cypris_workers.formats.conforming import common_layout, conformed
from cypris_workers.formats.cutting import Cut
from cypris_workers.formats.quantized import Quantized


@dataclass(frozen=True)
class Bank:
    """Its members are all plain, or all have one layout."""

    count: int
    member: Callable[[int], Weight]
    orders: Tensor | None = None  # [count, columns], if the members' orders differ.
    is_mixed: bool = False  # Their formats have no common layout, so they are unpacked.

    @classmethod
    def of(cls, members: Sequence[Weight], count: int) -> "Bank":
        """A single member stands for all."""
        if len(members) == 1:
            return cls(count, lambda expert: members[0])
        packed = [member for member in members if isinstance(member, Quantized)]
        layout = common_layout(dict.fromkeys(each.layout for each in packed)) if len(packed) == count else None
        if not layout:
            return cls(count, lambda expert: unpacked(members[expert]), is_mixed=bool(packed))
        ordered = any(each.order is not None for each in packed)
        alike = [conformed(each, layout, ordered=ordered) for each in packed]
        orders = [each.order for each in alike if each.order is not None]
        if all(order is orders[0] or torch.equal(order, orders[0]) for order in orders):
            return cls(count, alike.__getitem__)
        return cls(count, alike.__getitem__, torch.stack(orders))

    @classmethod
    def of_stack(cls, stack: Weight, count: int, rows: slice) -> "Bank":
        """A quantized stack has the rows of all experts in turn. Its format can read any slice of them."""
        if isinstance(stack, Stored):
            shape = (len(range(stack.shape[1])[rows]), *stack.shape[2:])
            return cls(count, lambda expert: replace(stack, shape=shape, read=lambda: stack.read()[expert, rows]))
        each = stack.rows // count
        return cls(count, lambda expert: _rows_of(stack, range(expert * each, (expert + 1) * each)[rows]))

    @cached_property
    def form(self) -> Quantized | None:
        """The first member. Under act-order it has the order of each, as [count, columns]."""
        if not isinstance(first := self.member(0), Quantized):
            return None
        if self.orders is not None:
            return replace(first, order=self.orders)
        # A plan lets one expert stand for all, whose orders would differ.
        if first.order is not None and (first.order[first.order != UNUSED].diff() < 0).any():
            return replace(first, order=first.order.repeat(self.count, 1))
        return first

    def changed(self, change: Callable[[Weight], Weight]) -> "Bank":
        """The change must leave orders that differ as they are."""
        return replace(self, member=lambda expert: change(self.member(expert)))

    def cut(self, cut: Cut) -> "Bank":
        """Kept indices with two axes have a line for each expert."""

        def member(expert: int) -> Weight:
            own = (kept[expert] if isinstance(kept, Tensor) and kept.dim() == 2 else kept for kept in cut)
            return Cut(*own).apply(self.member(expert))

        if self.orders is None or cut.inputs is None:
            return replace(self, member=member)
        return Bank.of([member(expert) for expert in range(self.count)], self.count)


Matched = dict[str, Weight | Bank]  # By the names of a model's tensors.


def form_of(weight: Weight | Bank | None) -> Quantized | None:
    if isinstance(weight, Bank):
        return weight.form
    return weight if isinstance(weight, Quantized) else None


def _rows_of(stack: Quantized, kept: range) -> Quantized:
    def read(rows: slice, device: torch.device) -> Unpacked:
        own = kept[rows]
        return stack.read(slice(own[0], own[-1] + 1, own.step), device)

    return replace(stack, rows=len(kept), read=read)
