"""Where a model's tensor comes from, when a checkpoint names, joins or turns it differently."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from cypris_kernels.packed.layout import Packed
from cypris_kernels.packed.reference import dequantize_reference
from cypris_workers.checkpoint.stored import Stored
from cypris_workers.formats.cutting import Cut, Kept
from cypris_workers.formats.quantized import Quantized

Weight = Stored | Quantized

CPU = torch.device("cpu")
CODES = ("weight", "qweight", "weight_packed", "B")  # In any format, a linear layer has one of these tensors.
SCALES = ("weight_scale", "weight.absmax", "SCB")  # Beside a tensor named "weight", they show that it holds codes.


class Source(NamedTuple):
    """A tensor of the checkpoint, which several of the model's may share.

    The experts' tensors come from one with the experts as its first axis, or else from one for each.
    """

    name: str
    shape: tuple[int, ...]
    take: Callable[[Weight], Weight] = lambda whole: whole  # Gives the model's tensor, without reading anything.
    experts: int = 0  # If set, each of so many has its own tensor. Its number stands for "{}" in the name.
    rows: slice = slice(None)  # Those of each expert that the model's tensor has, if they are stacked.

    @property
    def names(self) -> list[str]:
        return [self.name.format(expert) for expert in range(self.experts)] if self.experts else [self.name]


def renamed(name: str, spellings: Mapping[str, str]) -> str:
    """`spellings` has the checkpoint's for pieces of the model's names. They are replaced in turn."""
    for ours, theirs in spellings.items():
        name = name.replace(ours, theirs)
    return name


def rows_of(name: str, total: int, kept: Kept, shape: tuple[int, ...]) -> Source:
    """`shape` is that of the kept rows."""
    return Source(name, (total, *shape[1:]), Cut(rows=kept).apply)


def joined(name: str, shape: tuple[int, ...], whole: str, parts: Mapping[str, int]) -> Source | None:
    """If the name is that of one of these sibling layers, whose rows the layer `whole` has in turn."""
    first = 0
    for part, rows in parts.items():
        if f".{part}." in name:
            return rows_of(
                name.replace(f".{part}.", f".{whole}."), sum(parts.values()), range(first, first + rows), shape
            )
        first += rows
    return None


def has_layer(stored: Collection[str], layer: str) -> bool:
    return any(f"{layer}.{codes}" in stored for codes in CODES)


def changed(key: str, stored: tuple[int, ...], shape: tuple[int, ...], undo: Callable[[Tensor], Tensor]) -> Source:
    """For a tensor whose values or shape the checkpoint has changed."""

    def take(whole: Weight) -> Weight:
        plain = unpacked(whole)
        return replace(plain, shape=shape, read=lambda: undo(plain.read()))

    return Source(key, stored, take)


def transposed(source: Source) -> Source:
    """For a matrix that is stored as [inputs, outputs], or a stack of plain ones."""

    def turned(shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:-2], shape[-1], shape[-2])

    def take(whole: Weight) -> Weight:
        plain = unpacked(whole)
        return source.take(replace(plain, shape=turned(plain.shape), read=lambda: plain.read().mT))

    return source._replace(shape=turned(source.shape), take=take)


def of_conv1d(source: Source, stored: Collection[str]) -> Source:
    """For a matrix of transformers' Conv1D, which is transposed. Quantizers turn it the usual way round."""
    is_plain = source.name in stored and not any(source.name.replace("weight", mark) in stored for mark in SCALES)
    return transposed(source) if is_plain else source


def unpacked(weight: Weight) -> Stored:
    """For a parameter that no packed product reads. Each read unpacks all of it."""
    if isinstance(weight, Stored):
        return weight

    def read() -> Tensor:
        weight.fill(packed := Packed.empty(weight.layout, weight.rows, weight.order, CPU))
        return dequantize_reference(packed)

    return Stored(weight.path, weight.key, weight.shape, torch.float32, read, computed=True)
