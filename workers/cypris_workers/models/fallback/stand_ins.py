"""Lets a model run on the CPU at its real size with no weights.

Its matrices and its attention answer with noise, and note what they were given.
"""

from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from cypris_workers.models.fallback.attention import Call
from cypris_workers.models.fallback.experts import is_experts
from cypris_workers.models.fallback.skeleton import UnservableError

TOKENS = 7  # In each trial.
LARGEST_LOOSE_WEIGHT = 2**24  # Elements, of one that transformers' own code multiplies by.


class Note(NamedTuple):
    path: str  # Of a linear layer or of experts. Otherwise empty.
    inputs: list[Tensor]

    def agrees_with(self, other: "Note") -> bool:
        return self.path == other.path and all(map(_agree, self.inputs, other.inputs))


class LongCache(DynamicCache):  # type: ignore[misc]
    """It claims to hold a long past, and keeps nothing."""

    def __init__(self, config: Any, length: int) -> None:
        super().__init__(config=config)
        self._length = length
        self._written: set[int] = set()

    def get_seq_length(self, *_: object, **__: object) -> int:
        return self._length

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *_: object, **__: object) -> tuple[Tensor, Tensor]:
        """Each attention must get back its own earlier keys and values, which is all that pages can give it."""
        is_custom = any(type(layer).__module__ != DynamicCache.__module__ for layer in self.layers)
        if is_custom or layer_idx in self._written:
            raise UnservableError("it has rules of its own for what its cache keeps")
        self._written.add(layer_idx)
        return keys, values


class StandIns:
    def __init__(self, whole: nn.Module) -> None:
        self._noise = torch.Generator()
        self.notes: list[Note] | None = None
        self.calls: list[Call] = []
        self.replaceable: set[str] = set()  # A linear layer that has to be float32 stays transformers' own.
        for path, module in whole.named_modules():
            if is_experts(module):
                module.forward = partial(self._mix, path)
                self.replaceable.add(path)
            elif isinstance(module, nn.Linear) and _only_multiplies(module):
                module.forward = partial(self._multiply, path, module.out_features)  # type: ignore[method-assign]
                self.replaceable |= set() if module.weight.dtype == torch.float32 else {path}
            elif not isinstance(module, nn.Embedding):
                module.register_forward_pre_hook(partial(_check_loose_weights, path))
            for name, blank in module.named_parameters(recurse=False):
                setattr(module, name, nn.Parameter(self._draw(blank), requires_grad=False))

    def take_notes(self) -> list[Note]:
        """From now on, and with the same noise as the last time."""
        self._noise.manual_seed(0)
        self.notes, self.calls = [], []
        return self.notes

    def attend(self, call: Call) -> Tensor:
        if self.notes is not None:
            self.calls.append(call)
        note = Note("", [call.queries * call.scale, call.keys, call.values])
        return self._answer(note, *call.queries.shape[:2], call.values.shape[2])

    def _multiply(self, path: str, outputs: int, x: Tensor) -> Tensor:
        if x.shape[:-1].numel() % TOKENS:
            raise UnservableError(f"{path} takes only some tokens: its experts bypass transformers' experts interface")
        return self._answer(Note(path, [x]), *x.shape[:-1], outputs)

    def _mix(self, path: str, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return self._answer(Note(path, [hidden_states, top_k_index, top_k_weights]), *hidden_states.shape)

    def _answer(self, note: Note, *shape: int) -> Tensor:
        if self.notes is None:
            return note.inputs[0].new_zeros(shape)
        self.notes.append(Note(note.path, [each.clone() for each in note.inputs]))
        return torch.randn(shape, generator=self._noise)

    def _draw(self, blank: Tensor) -> Tensor:
        """A large weight is a view of one short line, in which its rows overlap."""
        line = torch.rand(sum(blank.shape), generator=self._noise) + (0.5 if blank.dim() == 1 else -0.5)
        weight = line.as_strided(blank.shape, (1,) * blank.dim())
        return weight.contiguous() if weight.numel() <= 2**16 else weight


def _only_multiplies(linear: nn.Linear) -> bool:
    """Some subclasses only spell the product differently, and others are routers."""
    if type(linear) is nn.Linear:
        return True
    x = torch.linspace(-1, 2, 6).view(2, 3)
    with suppress(Exception):
        out = torch.func.functional_call(linear, {"weight": x, "bias": x[:, 0]}, x)
        return _agree(out, x @ x.T + x[:, 0]) and linear.state_dict().keys() <= {"weight", "bias"}
    return False


def _check_loose_weights(path: str, module: nn.Module, _: object) -> None:
    for name, weight in module.named_parameters(path, recurse=False):
        if weight.numel() > LARGEST_LOOSE_WEIGHT:
            raise UnservableError(f"{name} is a large weight of no linear layer, embedding or known experts")


def _agree(one: Tensor, other: Tensor) -> bool:
    return one.numel() == other.numel() and torch.allclose(one.flatten(), other.flatten(), rtol=1e-4, atol=1e-4)
