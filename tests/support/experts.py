"""Random mixtures of experts."""

import dataclasses

import torch

from cypris_kernels.experts import Experts, Projection, Router, Routing
from cypris_kernels.packed.reference import dequantize_reference
from tests.support.packed import random_packed

ROUTINGS = {  # With the number of experts.
    "mixtral": (8, Routing(2, renormalized=True)),
    "qwen2_moe": (60, Routing(4)),
    "qwen3_moe": (128, Routing(8, renormalized=True)),
    "gpt_oss": (32, Routing(4, renormalized=True)),
    "jamba": (16, Routing(2)),
    "deepseek_v2": (60, Routing(6, factor=16.0, groups=6, kept_groups=3)),
    "deepseek_v3": (64, Routing(8, "sigmoid", True, 2.5, groups=8, kept_groups=4, group_best=2)),
}


def random_router(family, hidden, dtype):
    count, routing = ROUTINGS[family]
    weight = (torch.randn(count, hidden) / hidden**0.5).to(torch.float32 if "deepseek" in family else dtype)
    bias = torch.randn(count).to(dtype) if family == "gpt_oss" else None
    return Router(routing, weight, bias, torch.randn(count) / 5 - 0.6 if family == "deepseek_v3" else None)


def random_projection(count, outputs, inputs, dtype, form=None, *, group=32, with_bias=False, own_orders=False):
    """A packed one has an order with padding, unless its inputs are whole blocks. Outputs are as large as inputs."""
    bias = torch.randn(count * outputs).to(dtype) if with_bias else None
    if form is None:
        return Projection((torch.randn(count * outputs, inputs) / inputs**0.5).to(dtype), bias)
    weight = random_packed(count * outputs, inputs, inputs + -inputs % 32, group, torch.float32, **form)
    size = dequantize_reference(weight[:64]).norm(dim=1).mean()
    for part in (weight.scales, weight.shifts) if weight.layout.shift == "offsets" else (weight.scales,):
        part /= size
    if not own_orders:
        return Projection(weight, bias)
    order = torch.arange(inputs, dtype=torch.int32) if weight.order is None else weight.order
    orders = torch.stack([order[torch.randperm(len(order))] for _ in range(count)])
    return Projection(dataclasses.replace(weight, order=None), bias, orders)


def random_experts(count, hidden, width, dtype, forms=(None, None), clamp=None, **options):
    """The forms are those of the gate and up projections, together or apart, and of the down projection."""
    rows = 2 * width // (len(forms) - 1)
    gate_up = tuple(random_projection(count, rows, hidden, dtype, form, **options) for form in forms[:-1])
    return Experts(count, gate_up, random_projection(count, hidden, width, dtype, forms[-1], **options), clamp)
