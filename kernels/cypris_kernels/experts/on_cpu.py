"""A mixture of experts on the CPU. Pairs are sorted by expert, and one call multiplies them all."""

from functools import partial

import torch
from torch import Tensor

from cypris_kernels.cpu.by_token import by_token
from cypris_kernels.cpu.matmul import Runs, linear_cpu
from cypris_kernels.experts.reference import activate_reference, choose_reference
from cypris_kernels.experts.weights import Experts, Projection, Router


def mix_experts_cpu(x: Tensor, router: Router, experts: Experts, addend: Tensor | None = None) -> Tensor:
    chosen, weights = choose_reference(linear_cpu(x.float(), router.weight, router.bias, False), router)
    return mix_chosen_cpu(x, chosen, weights, experts, addend)


def mix_chosen_cpu(x: Tensor, chosen: Tensor, weights: Tensor, experts: Experts, addend: Tensor | None) -> Tensor:
    pairs, counts = chosen.flatten().argsort(stable=True), chosen.flatten().bincount(minlength=experts.count)
    results = _project(_activations(x[pairs // chosen.shape[1]], experts, counts), experts.down, counts)
    places = pairs.argsort().view_as(chosen)
    out = torch.nn.functional.embedding_bag(places, results, mode="sum", per_sample_weights=weights.to(x.dtype))
    return out if addend is None else out.add_(addend)


def _activations(x: Tensor, experts: Experts, counts: Tensor) -> Tensor:
    if len(experts.gate_up) == 1 and experts.clamp is None:
        return _project(x, experts.gate_up[0], counts, gated=True)
    gate_up = torch.cat([_project(x, part, counts) for part in experts.gate_up], dim=1)
    return by_token(partial(activate_reference, clamp=experts.clamp), gate_up)


def _project(x: Tensor, projection: Projection, counts: Tensor, *, gated: bool = False) -> Tensor:
    return linear_cpu(x, projection.weight, projection.bias, gated, Runs(counts, projection.orders))
