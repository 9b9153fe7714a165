"""A mixture of experts: each token is routed to a few gated MLPs, whose results are weighed and added up.

A "pair" is a token with one of its experts. Packed experts always multiply 16-bit or wider activations.
"""

from torch import Tensor

from cypris_kernels import cpu
from cypris_kernels.experts.gpu import mix_chosen, mix_experts_triton
from cypris_kernels.experts.on_cpu import mix_chosen_cpu, mix_experts_cpu
from cypris_kernels.experts.reference import mix_chosen_reference, mix_experts_reference
from cypris_kernels.experts.routing import Choice
from cypris_kernels.experts.tiles import height_of
from cypris_kernels.experts.weights import Clamp, Experts, Projection, Router, Routing

__all__ = [
    "Clamp",
    "Experts",
    "Projection",
    "Router",
    "Routing",
    "mix_chosen_experts",
    "mix_experts",
    "most_launches",
    "scratch_bytes",
]


def mix_experts(x: Tensor, router: Router, experts: Experts, addend: Tensor | None = None) -> Tensor:
    """x, the result and `addend`, which joins the sum, are [tokens, hidden]. Routing is part of it."""
    if cpu.takes(x):
        return mix_experts_cpu(x, router, experts, addend)
    return (mix_experts_triton if x.is_cuda else mix_experts_reference)(x, router, experts, addend)


def mix_chosen_experts(x: Tensor, chosen: Tensor, weights: Tensor, experts: Experts) -> Tensor:
    """For a model that routes by itself. Its routing is as in a `Choice`, but a token may repeat an expert.

    A pair whose expert is out of range counts for nothing: the kernels would take it for an address.
    """
    nearest = chosen.clamp(0, experts.count - 1)
    chosen, weights = nearest, weights.where(nearest == chosen, 0)
    if x.is_cuda:
        height = height_of(len(x), chosen.shape[1], experts, x.element_size())
        return mix_chosen(x, Choice(chosen, weights), experts, None, height)
    return (mix_chosen_cpu if cpu.takes(x) else mix_chosen_reference)(x, chosen, weights, experts, None)


def scratch_bytes(routing: Routing, count: int, hidden: int, width: int, element_size: int) -> int:
    """The most that `mix_experts` holds for each token, with its result. It needs no weights, for the memory plan."""
    pair = 28 + element_size * (hidden + 3 * width)  # The third width is room for the padding of orders.
    return 4 * count + element_size * hidden + routing.chosen * pair


def most_launches(experts: Experts) -> int:
    """Of `mix_experts` on a GPU, where each takes memory in a CUDA graph. Three route, sort and add up."""
    spread = [part.all_orders is not None or part.bits < 16 for part in experts.gate_up]
    return 3 + len(experts.gate_up) + sum(spread) + 1 + (experts.down.all_orders is not None)
