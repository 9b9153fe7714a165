"""Our experts behind transformers' experts interface. The model's own router chooses among them."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from cypris_kernels.experts import Experts, mix_chosen_experts
from cypris_workers.layers.experts import RoutedExperts
from cypris_workers.models.fallback.skeleton import UnservableError
from cypris_workers.parallel.peers import Peers
from cypris_workers.parallel.shares import Share

CHOICE_LAUNCHES = 5  # They convert the router's choice and bring it into range.


class ChosenExperts(RoutedExperts):
    def __init__(self, theirs: Any) -> None:
        count, hidden, width = theirs.down_proj.shape
        super().__init__(hidden, width, count, bias=False)
        self._peers: Peers | None = None

    def split(self, share: Share, peers: Peers) -> None:
        super().split(share, peers)
        self._peers = peers

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        chosen, weights = top_k_index.int().contiguous(), top_k_weights.float().contiguous()
        with self.gate_up_proj.residence, self.down_proj.residence:
            out = mix_chosen_experts(hidden_states.contiguous(), chosen, weights, self._operands)
        return self._peers.all_reduce(out) if self._peers else out

    @cached_property
    def _operands(self) -> Experts:
        """A model first runs once its weights have their memory."""
        return self.operands(None)


def is_experts(module: nn.Module) -> bool:
    return hasattr(module, "is_concatenated")  # `use_experts_implementation` gives a class this.


def check_experts(theirs: Any) -> None:
    names = {name for name, _ in theirs.named_parameters()}
    if names != {"gate_up_proj", "down_proj"} or theirs.is_transposed or not theirs.is_concatenated:
        raise UnservableError("its experts are not plain gated MLPs without biases")
    gate_up = torch.linspace(-100, 100, 2 * theirs.down_proj.shape[2]) * torch.tensor([[1], [-1], [0.01]])
    gate, up = gate_up.chunk(2, dim=1)
    if not torch.allclose(theirs._apply_gate(gate_up), nn.functional.silu(gate) * up):
        raise UnservableError("its experts have another activation than plain SiLU")
