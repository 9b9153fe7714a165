"""A mixture of experts. Under tensor parallelism each rank has some neurons of every expert.

Its tensors are the router's gate.{weight, bias, e_score_correction_bias}; experts.{gate, up, down}_proj.{weight, bias}
with the experts as their first axis; shared_expert.{gate, up, down}_proj.weight; and shared_expert_gate.weight.
"""

from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor, nn

from cypris_kernels.activation import Activation
from cypris_kernels.cpu.by_token import by_token
from cypris_kernels.experts import (
    Clamp,
    Experts,
    Projection,
    Router,
    Routing,
    mix_experts,
    most_launches,
    scratch_bytes,
)
from cypris_kernels.linear import linear
from cypris_kernels.packed.layout import Packed
from cypris_proto.description import Buffer
from cypris_proto.errors import StartupError
from cypris_workers.layers.costs import Costly, Costs
from cypris_workers.layers.linear import MergedLinear
from cypris_workers.layers.mlp import Mlp
from cypris_workers.layers.parameters import MatrixBank, blank
from cypris_workers.layers.splitting import Splittable
from cypris_workers.parallel.peers import Peers
from cypris_workers.parallel.shares import EXPERT_GRAINS, Share

SHARED_LAUNCHES = 5  # The activation; the gate's product, which cuBLAS may split, its sigmoid, and the scaling.
MOST_EXPERTS = 2**16  # Their tensors are looked for one by one.


class Gate(nn.Module):
    """It is never packed: a checkpoint's quantized one is unpacked."""

    def __init__(self, hidden: int, outputs: int, *, bias: bool = False, correction: bool = False) -> None:
        super().__init__()
        self.weight = blank(outputs, hidden)
        self.bias = blank(outputs) if bias else None
        self.e_score_correction_bias = blank(outputs, exact=True) if correction else None


class SharedExpert(Mlp):
    def forward(self, x: Tensor) -> Tensor:
        """This rank's part. It is summed over the ranks together with the routed experts'."""
        return MergedLinear.forward(self.down_proj, self.gate_up_proj.forward(x))


class RoutedExperts(nn.Module, Splittable):
    def __init__(self, hidden: int, width: int, count: int, *, bias: bool) -> None:
        super().__init__()
        if count > MOST_EXPERTS:
            raise StartupError(f"config.json has {count} experts in a layer, and at most {MOST_EXPERTS} are supported")
        self.gate_up_proj = MatrixBank(count, hidden, {"gate_proj": width, "up_proj": width}, bias=bias)
        self.down_proj = MatrixBank(count, width, {"": hidden}, bias=bias)

    def split(self, share: Share, peers: Peers) -> None:
        neurons = self.down_proj.inputs_by_group(share.part_of(self.down_proj.inputs, EXPERT_GRAINS))
        self.gate_up_proj.keep_rows(neurons, neurons)
        self.down_proj.keep_inputs(neurons, peers)

    def operands(self, clamp: Clamp | None) -> Experts:
        first, *rest = _projections(self.gate_up_proj)  # Gate and up are one, unless their layouts differ.
        (down,) = _projections(self.down_proj)
        return Experts(self.down_proj.count, (first, rest[0]) if rest else (first,), down, clamp)

    def needs(self, routing: Routing, dtype: torch.dtype) -> Costs:
        experts = self.operands(None)
        scratch = scratch_bytes(routing, experts.count, experts.hidden, experts.width, dtype.itemsize)
        return Costs(Buffer(per_step_token=scratch), most_launches(experts))


class Mixture(nn.Module, Splittable, Costly):
    def __init__(
        self,
        hidden: int,
        width: int,
        count: int,
        routing: Routing,
        activation: Activation | Clamp,
        *,
        bias: bool = False,  # In the router and in the routed experts.
        correction: bool = False,  # The router has one.
        shared_width: int = 0,  # Of an expert that takes every token.
        shared_gate: bool = False,  # A sigmoid of the token scales that expert's result.
    ) -> None:
        super().__init__()
        _check(count, routing, activation)
        self._routing, self._clamp = routing, activation if isinstance(activation, Clamp) else None
        self._peers: Peers | None = None
        self.gate = Gate(hidden, count, bias=bias, correction=correction)
        # Offloaded matrices arrive in the order in which they are set here.
        self.shared_expert = SharedExpert(hidden, shared_width) if shared_width else None
        self.shared_expert_gate = Gate(hidden, 1) if shared_width and shared_gate else None
        self.experts = RoutedExperts(hidden, width, count, bias=bias)

    def split(self, share: Share, peers: Peers) -> None:
        self._peers = peers

    def costs(self, dtype: torch.dtype) -> Costs:
        routed = self.experts.needs(self._routing, dtype)
        if not (shared := self.shared_expert):
            return routed
        scratch = dtype.itemsize * (shared.gate_up_proj.inputs + 3 * shared.down_proj.inputs)
        return Costs(routed.scratch + Buffer(per_step_token=scratch), routed.launches + SHARED_LAUNCHES)

    def forward(self, x: Tensor) -> Tensor:
        shared = None
        if self.shared_expert:
            shared = self.shared_expert.forward(x)
            if self.shared_expert_gate:
                shared *= by_token(Tensor.sigmoid_, linear(x, self.shared_expert_gate.weight))
        with self.experts.gate_up_proj.residence, self.experts.down_proj.residence:
            out = mix_experts(x, *self._operands, shared)
        return self._peers.all_reduce(out) if self._peers else out

    @cached_property
    def _operands(self) -> tuple[Router, Experts]:
        """A model first runs once its weights have their memory."""
        router = Router(self._routing, self.gate.weight, self.gate.bias, self.gate.e_score_correction_bias)
        return router, self.experts.operands(self._clamp)


def _projections(bank: MatrixBank) -> list[Projection]:
    biases = [None] * len(bank.stack) if bank.bias is None else bank.bias.chunk(len(bank.stack))
    return [_projection(weight, bias) for weight, bias in zip(bank.stack, biases, strict=True)]


def _projection(weight: Tensor | Packed, bias: Tensor | None) -> Projection:
    if isinstance(weight, Packed) and weight.order is not None and weight.order.dim() == 2:  # A line for each expert.
        return Projection(replace(weight, order=weight.order[0]), bias, weight.order)
    return Projection(weight, bias)


def _check(count: int, routing: Routing, activation: Activation | Clamp) -> None:
    if activation != "silu" and not isinstance(activation, Clamp):
        raise StartupError(f"the hidden_act of config.json is {activation}, and experts support only silu")
    size, rest = divmod(count, routing.groups)
    if rest or routing.kept_groups > routing.groups or routing.group_best > size:
        groups = f"{routing.groups} equal groups, of which {routing.kept_groups} are kept"
        raise StartupError(f"config.json has {count} experts, which do not make {groups}")
    if routing.chosen > (most := routing.kept_groups * size):
        raise StartupError(f"config.json has num_experts_per_tok {routing.chosen}, with {most} experts to choose from")
