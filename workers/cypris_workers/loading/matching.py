"""Finds a tensor of the checkpoint for each one of a whole model's, from their headers."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import torch

from cypris_kernels.garbage import no_collections
from cypris_proto.errors import StartupError
from cypris_workers.checkpoint.base import Checkpoint, Shapes, Weights
from cypris_workers.checkpoint.sources import Source, unpacked
from cypris_workers.checkpoint.stored import Stored
from cypris_workers.layers.parameters import MatrixBank, matrix_layers, matrix_names, tensor_shapes
from cypris_workers.loading.banks import Bank, Matched
from cypris_workers.loading.checking import check_tensors
from cypris_workers.models.config import DecoderConfig
from cypris_workers.models.family import Family
from cypris_workers.models.model import Model


@dataclass(frozen=True)
class Whole:
    """A model with all its layers, before it is split or placed."""

    family: Family
    config: DecoderConfig
    model: Model
    shapes: Shapes

    @classmethod
    def of(cls, family: Family, config: DecoderConfig) -> "Whole":
        try:
            model = family.build(config, range(len(config.windows)))
        except (RuntimeError, TypeError) as error:  # torch has no error of its own for it.
            if "overflow" not in str(error).lower():
                raise
            raise StartupError("the model's config has sizes that no tensor can have") from None
        return cls(family, config, model, tensor_shapes(model))

    @property
    def parameters(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    @property
    def table_names(self) -> tuple[str, str]:
        """Of the embedding and the head. `shapes` lacks a head that is tied."""
        return self.model.embedding_name, self.model.head_name

    def shapes_with_head(self) -> Shapes:
        embedding, head = self.table_names
        return {head: self.shapes[embedding], **self.shapes}

    def matrices(self) -> set[str]:
        """The names of the tensors that may stay packed."""
        return matrix_names(self.model)

    def projections(self) -> set[str]:
        return self.matrices().difference(self.table_names)

    def banks(self) -> set[str]:
        """The names of the tensors whose first axis is the experts."""
        banks = [(path, layer) for path, layer in matrix_layers(self.model).items() if isinstance(layer, MatrixBank)]
        return {
            f"{part}.{kind}" for path, bank in banks for part in bank.part_paths(path) for kind in ("weight", "bias")
        }


# Experts' headers make a million objects and no garbage. Walking them again and again would double the time.
@no_collections()
def match_weights(
    checkpoint: Checkpoint, whole: Whole, side_weights: Callable[[], Weights] = dict
) -> tuple[Whole, Matched]:
    """The weights have the model's names, apart from harmless extras. The model may turn out to have its own head.

    `side_weights` lie in files of their own, and are asked for only if the checkpoint lacks something.
    """
    sources = checkpoint.sources(whole.shapes_with_head(), whole.family)
    projections = _stored_shapes(sources, whole.projections())
    found = checkpoint.weights(_stored_shapes(sources, sources.keys()), projections)
    whole = _settle_head(whole, sources, found)

    needed = _stored_shapes(sources, whole.shapes)
    if needed.keys() - found.keys():
        found |= side_weights()
    extras = {key: tensor for key, tensor in found.items() if key not in needed and not whole.family.ignores(key)}
    check_tensors(needed, {key: tensor for key, tensor in found.items() if key in needed or key in extras})
    return whole, {**extras, **_take_parts(whole, sources, found)}


def _stored_shapes(sources: dict[str, Source], names: Iterable[str]) -> Shapes:
    """Of the checkpoint's tensors that fill these of the model's."""
    return {key: sources[name].shape for name in names for key in sources[name].names}


def _take_parts(whole: Whole, sources: dict[str, Source], found: Weights) -> Matched:
    matrices, banks = whole.matrices(), whole.banks()
    weights: Matched = {}
    for name, shape in whole.shapes.items():
        source = sources[name]
        taken = [source.take(found[key]) for key in source.names]
        if name not in banks:
            weights[name] = taken[0] if name in matrices else unpacked(taken[0])
        elif source.experts:
            weights[name] = Bank.of(taken, shape[0])
        else:
            weights[name] = Bank.of_stack(taken[0], shape[0], source.rows)
    return weights


def _settle_head(whole: Whole, sources: dict[str, Source], found: Weights) -> Whole:
    """Leaves a head among the `found` only if the model that it returns has one of its own."""
    embedding, head = (sources[name].name for name in whole.table_names)
    if not whole.config.generates:
        if (unused := found.pop(head, None)) and whole.config.tied_head:
            found.setdefault(embedding, unused)
    elif whole.config.tied_head and not _tie_head(found, embedding, head):
        return Whole.of(whole.family, replace(whole.config, tied_head=False))
    return whole


def _tie_head(weights: Weights, embedding_name: str, head_name: str) -> bool:
    """A tied table may be saved under either name, or both. Two different tables are not tied, whatever the label."""
    head, embedding = weights.get(head_name), weights.get(embedding_name)
    if head and embedding:
        if not (isinstance(head, Stored) and isinstance(embedding, Stored)):
            return False
        # A plan's stand-ins repeat one value, billions of times.
        if any((table := head.read()).stride()) and not torch.equal(table, embedding.read()):
            return False
    if head:
        weights[embedding_name] = weights.pop(head_name)
    return True
