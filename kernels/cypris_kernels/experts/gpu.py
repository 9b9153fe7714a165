"""The launches of a mixture of experts: at least three for a few tokens, and five for more. The host is never asked."""

from torch import Tensor

from cypris_kernels.experts.grouped import multiply_groups
from cypris_kernels.experts.hopper import multiply_groups_on_hopper
from cypris_kernels.experts.products import prepare
from cypris_kernels.experts.routing import Choice, route_triton
from cypris_kernels.experts.sorting import sort_into_tiles, sum_pairs
from cypris_kernels.experts.tiles import height_of, hopper_shape, tile_of
from cypris_kernels.experts.vector import multiply_and_sum, multiply_pairs
from cypris_kernels.experts.weights import Experts, Projection, Router


def mix_experts_triton(x: Tensor, router: Router, experts: Experts, addend: Tensor | None = None) -> Tensor:
    height = height_of(len(x), router.routing.chosen, experts, x.element_size())
    return mix_chosen(x, route_triton(x, router), experts, addend, height)


def mix_chosen(x: Tensor, choice: Choice, experts: Experts, addend: Tensor | None, height: int) -> Tensor:
    chosen, size = choice.experts, x.element_size()
    groups = sort_into_tiles(chosen, experts.count, height) if height > 1 else None

    def project(inputs: Tensor, projection: Projection, gates: Tensor | None = None) -> Tensor:
        shape, lines = hopper_shape(experts, projection, height, size), groups.lines if groups else None
        operands, product = prepare(inputs, experts, projection, chosen, gates, lines, by_pair=bool(shape))
        out = x.new_empty(chosen.numel(), product.OUTPUTS)
        if not groups:
            multiply_pairs(out, operands, product, chosen, tile_of(product, 1, size))
        elif shape:
            multiply_groups_on_hopper(out, operands, product, groups, shape)
        else:
            multiply_groups(out, operands, product, groups, tile_of(product, height, size))
        return out

    activated = project(x, experts.gate_up[0])
    if len(experts.gate_up) == 2:
        activated = project(x, experts.gate_up[1], gates=activated)
    if groups:
        return sum_pairs(project(activated, experts.down), groups, choice.weights, addend)
    operands, product = prepare(activated, experts, experts.down, chosen)
    return multiply_and_sum(operands, product, choice, addend, tile_of(product, 1, size, summed=chosen.shape[1]))
