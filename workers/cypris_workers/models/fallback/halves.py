"""Runs one of transformers' models as the runner needs it: a step's tokens first, and later the logits of a few."""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from cypris_workers.models.fallback.attention import UNMASKED, Attend, attending
from cypris_workers.models.fallback.skeleton import settle

# The kinds of layer that a rotary embedding serves, each with the axes that images add to its positions.
Turns = dict[str | None, tuple[int, ...]]


class Joint(NamedTuple):
    """Where a model comes apart."""

    body: str  # The path of the module that ends in the hidden states.
    output: Any  # The class of its result.
    unused: list[str]  # The paths of modules that no text reaches, such as a vision tower.
    rotaries: dict[str, Turns]  # By path.


class AngleTables:
    """What a rotary embedding gives for one sequence of the served length.

    Dynamic and long RoPE would otherwise change with a step's longest request, and ask the host which that is.
    """

    def __init__(self, rotary: nn.Module, turns: Turns) -> None:
        """It answers for the module from now on."""
        self._rotary, self._turns = copy.deepcopy(rotary), turns  # The copy stays on the CPU.
        self.tables: dict[str | None, Any] = {}  # [..., 1, positions, lanes] each.
        rotary.forward = self._look_up

    def prepare(self, length: int, device: torch.device, dtype: torch.dtype) -> None:
        for kind, axes in self._turns.items():
            positions = torch.arange(length).expand(*axes, 1, -1)
            tables = self._rotary(torch.empty(0, dtype=dtype), positions, *([kind] if kind else []))
            self.tables[kind] = tree_map(lambda table: table.to(device), tables)

    def _look_up(self, x: Tensor, position_ids: Tensor, layer_type: str | None = None) -> Any:
        """position_ids ends in [tokens, 1]. Text has the same positions on all axes before those."""
        positions = position_ids.reshape(-1, position_ids.shape[-2])[-1]
        return tree_map(lambda table: table.index_select(-2, positions).transpose(-2, -3), self.tables[layer_type])


class Halves:
    """It takes the model over. Each token is a sequence of its own there, so only attention can join two."""

    def __init__(self, whole: Any, joint: Joint) -> None:
        self._whole, self._output = whole, joint.output
        whole.config._attn_implementation = UNMASKED
        for path in joint.unused:
            whole.set_submodule(path, nn.Module())
        self.angles = [AngleTables(whole.get_submodule(path), turns) for path, turns in joint.rotaries.items()]
        body = whole.get_submodule(joint.body)
        self._run_body, body.forward = body.forward, self._skip_body

    def prepare(self, length: int, device: torch.device, dtype: torch.dtype) -> None:
        settle(self._whole, device, dtype)
        for tables in self.angles:
            tables.prepare(length, device, dtype)

    def hidden(self, token_ids: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        token_ids, positions = token_ids.long()[:, None], positions.long()[:, None]
        with attending(attend):
            out: Tensor = self._run_body(input_ids=token_ids, position_ids=positions, use_cache=False).last_hidden_state
        return out.squeeze(1)

    def logits(self, hidden: Tensor) -> Tensor:
        """With all that the model does before and after its head."""
        out: Tensor = self._whole(inputs_embeds=hidden[:, None], use_cache=False).logits
        return out.squeeze(1).to(hidden.dtype).contiguous()

    def _skip_body(self, *_: object, inputs_embeds: Tensor, **__: object) -> Any:
        return self._output(last_hidden_state=inputs_embeds)
