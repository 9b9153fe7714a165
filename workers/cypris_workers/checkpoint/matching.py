"""Finds a tensor of the checkpoint for each one of a whole model's, from their headers."""

import gc
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch

from cypris_proto.errors import StartupError
from cypris_workers.checkpoint.banks import Bank, Matched
from cypris_workers.checkpoint.base import Checkpoint, Shapes, Weights
from cypris_workers.checkpoint.sources import unpacked
from cypris_workers.checkpoint.stored import Stored
from cypris_workers.checkpoint.weights import check_tensors
from cypris_workers.layers.parameters import MatrixBank, checkpoint_tensors, matrix_layers, matrix_names
from cypris_workers.models.causal_lm import Model
from cypris_workers.models.config import DecoderConfig
from cypris_workers.models.family import Family


@dataclass(frozen=True)
class Whole:
    """A model with all its layers, before it is split or placed."""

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
        tensors = checkpoint_tensors(model)
        return cls(config, model, {name: tuple(t.shape) for name, t in tensors if isinstance(t, torch.Tensor)})

    @property
    def parameters(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    def matrices(self) -> set[str]:
        """The names of the tensors that may stay packed."""
        return matrix_names(self.model)

    def banks(self) -> set[str]:
        """The names of the tensors whose first axis is the experts."""
        banks = [(path, layer) for path, layer in matrix_layers(self.model).items() if isinstance(layer, MatrixBank)]
        return {
            f"{part}.{kind}" for path, bank in banks for part in bank.part_paths(path) for kind in ("weight", "bias")
        }


@contextmanager
def _no_collections() -> Iterator[None]:
    """Experts' headers make a million objects and no garbage. Walking them again and again would double the time."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@_no_collections()
def match_weights(
    checkpoint: Checkpoint, family: Family, whole: Whole, side_weights: Callable[[], Weights] = dict
) -> tuple[Whole, Matched]:
    """The weights have the model's names, apart from harmless extras. The model may turn out to have its own head.

    `side_weights` lie in files of their own, and are asked for only if the checkpoint lacks something.
    """
    embedding, head = whole.model.embedding_name, whole.model.head_name
    sources = checkpoint.sources({head: whole.shapes[embedding], **whole.shapes}, family)
    keys = {name: source.names for name, source in sources.items()}
    projections = {key for name in whole.matrices() - {embedding, head} for key in keys[name]}
    found = checkpoint.weights({key: sources[name].shape for name in sources for key in keys[name]}, projections)
    if not whole.config.generates:
        if (unused := found.pop(sources[head].name, None)) and whole.config.tied_head:
            found.setdefault(sources[embedding].name, unused)
    elif whole.config.tied_head and not _tie_head(found, sources[embedding].name, sources[head].name):
        whole = Whole.of(family, replace(whole.config, tied_head=False))
    needed = {key: sources[name].shape for name in whole.shapes for key in keys[name]}
    found |= side_weights() if needed.keys() - found.keys() else {}
    found = {name: tensor for name, tensor in found.items() if name in needed or not family.ignores(name)}
    check_tensors(needed, found)

    weights: Matched = {name: tensor for name, tensor in found.items() if name not in needed}
    matrices, banks = whole.matrices(), whole.banks()
    for name, shape in whole.shapes.items():
        source = sources[name]
        taken = [source.take(found[key]) for key in keys[name]]
        if name in banks:
            weights[name] = (
                Bank.of(taken, shape[0]) if source.experts else Bank.of_stack(taken[0], shape[0], source.rows)
            )
        else:
            weights[name] = taken[0] if name in matrices else unpacked(taken[0])
    return whole, weights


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
