"""How parameters map to checkpoint tensors. By default one is the whole tensor of the same name."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from cypris_kernels.packed.layout import UNUSED, Allocate, Packed
from cypris_workers.formats.cutting import Cut, Kept
from cypris_workers.formats.quantized import Quantized
from cypris_workers.parallel.peers import Peers


@dataclass(frozen=True)
class PackedBank:
    """One part of each expert, in a matrix where an expert has `parts` of equal size in turn."""

    weight: Packed
    count: int
    parts: int
    part: int

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, expert: int) -> Packed:
        rows, place = len(self.weight) // (self.count * self.parts), expert * self.parts + self.part
        own = self.weight[place * rows : (place + 1) * rows]
        return replace(own, order=own.order[expert]) if own.order is not None and own.order.dim() == 2 else own

    @property
    def nbytes(self) -> int:
        return self.weight.nbytes // self.parts


Stack = list[Tensor | Packed]
Target = Tensor | Packed | PackedBank  # What one of a checkpoint's tensors fills.


def blank(*shape: int, exact: bool = False) -> nn.Parameter:
    """A parameter with no memory yet: models are built on the meta device, and placed once they are known to fit.

    It then takes the model's type, unless it is `exact`, and so float32.
    """
    dtype = torch.float32 if exact else torch.bfloat16
    return nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"), requires_grad=False)


class Matrix(nn.Module):
    """A layer with a weight matrix. Its rows, and those of its bias, are those of its parts in turn."""

    def __init__(self, inputs: int, parts: Mapping[str, int], *, bias: bool = False) -> None:
        """`parts` has the rows of sibling layers in the checkpoint, by name. The layer itself is named ""."""
        super().__init__()
        self.inputs, self.parts = inputs, parts
        self.stack: Stack = [blank(sum(parts.values()), inputs)]
        self.bias = blank(sum(parts.values())) if bias else None
        self.cuts = [Cut()] * len(parts)  # What this rank holds of each part.
        self.forms: Sequence[Quantized | None] = [None] * len(parts)  # None for a plain part.
        # If offloaded: the weights in host memory. The stack has them only inside `residence`.
        self.home: Stack | None = None
        self.residence: AbstractContextManager[None] = nullcontext()

    def keep_rows(self, *kept: Kept) -> None:
        """Of each part."""
        self.cuts = [Cut(rows=rows) for rows in kept]
        self.parts = dict(zip(self.parts, map(len, kept), strict=True))
        self.bias = None if self.bias is None else blank(sum(self.parts.values()))

    def keep_inputs(self, kept: Kept, peers: Peers) -> None:
        """Of a layer with one part. The ranks' results are summed, so only one adds the bias."""
        self.cuts, self.inputs = [Cut(inputs=kept)], _kept_of_each(kept)
        if peers.index:
            self.bias = None

    def inputs_by_group(self, places: range) -> Kept:
        """The inputs at these places, once they are sorted by their groups of scales. Under act-order that makes whole
        groups of a run of places. Experts with orders of their own get a line each.
        """
        if not (form := self.forms[0]) or (order := form.order) is None:
            return places
        inputs = order[order != UNUSED].view(*order.shape[:-1], -1)
        return inputs[..., places.start : places.stop].long().sort().values

    def part_paths(self, path: str) -> list[str]:
        return [f"{path.rpartition('.')[0]}.{part}" if part else path for part in self.parts]

    def part_views(self, parameter: Tensor) -> Sequence[Tensor]:
        """Of a parameter with an element for each row."""
        return parameter.split_with_sizes(list(self.parts.values()))

    def part_weights(self) -> Iterator[Target]:
        """Views of the memory that the weights stay in."""
        sizes = iter(self.parts.values())
        for weight in self.home or self.stack:
            end = 0
            while end < len(weight):
                first, end = end, end + next(sizes)
                yield weight[first:end]

    def new_stack(self, allocate: Allocate, dtype: torch.dtype, device: torch.device) -> Stack:
        """Neighbours of one form become one matrix, and so one product."""
        runs: list[tuple[Quantized | None, int]] = []
        for form, rows in zip(self.forms, self.parts.values(), strict=True):
            fused = runs.pop()[1] if runs and _can_fuse(runs[-1][0], form) else 0
            runs.append((form, fused + rows))
        return [
            Packed.empty(form.layout, rows, form.order, device, allocate)
            if form
            else allocate((rows, self.inputs), dtype)
            for form, rows in runs
        ]


class MatrixBank(Matrix):
    """The same layer of each of `count` experts. Its parts have equal sizes, and the experts as their first axis.

    In a matrix of the stack, each expert has its parts in turn. Its order may have a line for each expert.
    """

    def __init__(self, count: int, inputs: int, parts: Mapping[str, int], *, bias: bool = False) -> None:
        super().__init__(inputs, {name: count * rows for name, rows in parts.items()}, bias=bias)
        self.count = count

    def keep_rows(self, *kept: Kept) -> None:
        """Of each expert. Indices with two axes have a line for each."""
        super().keep_rows(*(range(self.count * _kept_of_each(rows)) for rows in kept))
        self.cuts = [Cut(rows=rows) for rows in kept]

    def part_views(self, parameter: Tensor) -> Sequence[Tensor]:
        return [view for piece in parameter.chunk(len(self.stack)) for view in self._unstack(piece)]

    def part_weights(self) -> Iterator[Target]:
        for weight in self.home or self.stack:
            if isinstance(weight, Tensor):
                yield from self._unstack(weight)
            else:
                yield from (PackedBank(weight, self.count, self._fused, part) for part in range(self._fused))

    @property
    def _fused(self) -> int:
        """Parts in each matrix."""
        return len(self.parts) // len(self.stack)

    def _unstack(self, rows: Tensor) -> Sequence[Tensor]:
        return rows.view(self.count, self._fused, -1, *rows.shape[1:]).unbind(1)


def checkpoint_tensors(model: nn.Module) -> Iterator[tuple[str, Target]]:
    """Each checkpoint tensor's name, and the part of the model that it fills."""
    for path, layer in model.named_modules():
        paths = layer.part_paths(path) if isinstance(layer, Matrix) else [path]
        if isinstance(layer, Matrix):
            yield from zip((f"{part}.weight" for part in paths), layer.part_weights(), strict=True)
        for kind, parameter in layer.named_parameters(recurse=False):
            pieces = layer.part_views(parameter) if isinstance(layer, Matrix) else [parameter]
            yield from zip((f"{part}.{kind}" for part in paths), pieces, strict=True)


def tensor_shapes(model: nn.Module) -> dict[str, tuple[int, ...]]:
    """By their checkpoint names, of a model whose matrices are still plain."""
    return {name: tuple(target.shape) for name, target in checkpoint_tensors(model) if isinstance(target, Tensor)}


def matrix_layers(model: nn.Module) -> dict[str, Matrix]:
    return {path: layer for path, layer in model.named_modules() if isinstance(layer, Matrix)}


def matrix_names(model: nn.Module) -> set[str]:
    return {f"{part}.weight" for path, matrix in matrix_layers(model).items() for part in matrix.part_paths(path)}


def _kept_of_each(kept: Kept) -> int:
    return len(kept) if isinstance(kept, range) else kept.shape[-1]


def _can_fuse(one: Quantized | None, other: Quantized | None) -> bool:
    if one is None or other is None:
        return one is other
    if one.order is None or other.order is None:
        return one.layout == other.layout and one.order is other.order
    return one.layout == other.layout and torch.equal(one.order, other.order)
