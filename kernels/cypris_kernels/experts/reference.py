"""A mixture of experts in plain torch: the kernels' oracle, and the path where no kernel applies."""

import dataclasses
import math

import torch
from torch import Tensor

from cypris_kernels.cpu.by_token import by_token
from cypris_kernels.experts.weights import Clamp, Experts, Projection, Router
from cypris_kernels.packed.reference import packed_linear_reference

LEAST_TOTAL = 1e-20  # Sigmoids may all be 0.


def mix_experts_reference(x: Tensor, router: Router, experts: Experts, addend: Tensor | None = None) -> Tensor:
    return mix_chosen_reference(x, *route_reference(x, router), experts, addend)


def mix_chosen_reference(x: Tensor, chosen: Tensor, weights: Tensor, experts: Experts, addend: Tensor | None) -> Tensor:
    out = torch.zeros_like(x, dtype=torch.float32) if addend is None else addend.to(torch.float32, copy=True)
    for expert in chosen.unique().tolist():
        tokens, ranks = torch.where(chosen == expert)
        gate_up = torch.cat([_project(x[tokens], part, expert, experts.count) for part in experts.gate_up], dim=1)
        results = _project(activate_reference(gate_up, experts.clamp), experts.down, expert, experts.count)
        out.index_add_(0, tokens, results * weights[tokens, ranks, None])
    return out.to(x.dtype)


def route_reference(x: Tensor, router: Router) -> tuple[Tensor, Tensor]:
    """Each token's experts, the best first, and their weights as float32. Both are [tokens, chosen]."""
    logits = x.float() @ router.weight.float().T
    return choose_reference(logits if router.bias is None else logits + router.bias, router)


def choose_reference(logits: Tensor, router: Router) -> tuple[Tensor, Tensor]:
    routing = router.routing
    scores = logits.softmax(1) if routing.scores == "softmax" else by_token(torch.sigmoid, logits)
    merits = scores if router.correction is None else scores + router.correction
    if routing.kept_groups < routing.groups:
        grouped = merits.unflatten(1, (routing.groups, -1))
        dropped = _ranked(grouped.topk(routing.group_best).values.sum(2))[:, routing.kept_groups :]
        merits = grouped.scatter(1, dropped[:, :, None].expand(-1, -1, grouped.shape[2]), -math.inf).flatten(1)
    chosen = _ranked(merits)[:, : routing.chosen]
    weights = scores.gather(1, chosen)
    if routing.renormalized:
        weights /= weights.sum(1, keepdim=True) + LEAST_TOTAL
    return chosen, weights * routing.factor


def activate_reference(gate_up: Tensor, clamp: Clamp | None) -> Tensor:
    gate, up = gate_up.chunk(2, dim=1)
    if clamp is None:
        return torch.nn.functional.silu(gate) * up
    gate = gate.clamp(max=clamp.limit)
    return gate * (clamp.slope * gate).sigmoid() * (up.clamp(-clamp.limit, clamp.limit) + 1)


def _ranked(merits: Tensor) -> Tensor:
    return merits.argsort(dim=1, descending=True, stable=True)


def _project(x: Tensor, projection: Projection, expert: int, count: int) -> Tensor:
    """float32."""
    outputs = len(projection.weight) // count
    rows = slice(expert * outputs, (expert + 1) * outputs)
    weight, bias = projection.weight[rows], None if projection.bias is None else projection.bias[rows].float()
    if isinstance(weight, Tensor):
        return torch.nn.functional.linear(x.float(), weight.float(), bias)
    if projection.orders is not None:
        weight = dataclasses.replace(weight, order=projection.orders[expert])
    return packed_linear_reference(x.float(), weight, bias, False)
