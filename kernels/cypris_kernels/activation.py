"""The activation between an MLP's two matrix products."""

from collections.abc import Callable
from functools import partial
from typing import Literal

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from cypris_kernels import card, cpu
from cypris_kernels.card import await_inputs
from cypris_kernels.cpu.layer import activate_cpu

Activation = Literal["silu", "gelu", "gelu_tanh", "relu", "relu2"]

# By their names in config.json.
ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "relu2": "relu2",
}
BLOCK = 1024

_FUNCTIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": torch.relu,
    "relu2": lambda x: x.relu().square_(),
}


def activate(x: Tensor, activation: Activation, gated: bool) -> Tensor:
    """If `gated`, x is [tokens, 2 * width], and the activation of its first half multiplies the second."""
    if cpu.takes(x):
        return activate_cpu(x, activation, gated)
    return (activate_triton if x.is_cuda else activate_reference)(x, activation, gated)


def activate_reference(x: Tensor, activation: Activation, gated: bool) -> Tensor:
    if not gated:
        return _FUNCTIONS[activation](x)
    gate, up = x.chunk(2, dim=-1)
    return _FUNCTIONS[activation](gate) * up


def activate_triton(x: Tensor, activation: Activation, gated: bool) -> Tensor:
    tokens, width = x.shape[0], x.shape[1] >> gated
    out = x.new_empty(tokens, width)
    _activate[(tokens * triton.cdiv(width, BLOCK),)](out, x, width, activation, gated, BLOCK, **card.early_launch())
    return out


silu_gate = partial(activate, activation="silu", gated=True)
silu_gate_reference = partial(activate_reference, activation="silu", gated=True)
silu_gate_triton = partial(activate_triton, activation="silu", gated=True)


@triton.jit
def _activate(
    out: tl.tensor,
    x: tl.tensor,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_inputs(EARLY)
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // BLOCKS).to(tl.int64)
    columns = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    line = x + token * (2 if GATED else 1) * WIDTH
    value = tl.load(line + columns, inside).to(tl.float32)
    up = tl.load(line + WIDTH + columns, inside).to(tl.float32) if GATED else 1.0
    if ACTIVATION == "silu":
        value *= tl.sigmoid(value)
    elif ACTIVATION == "gelu":
        value *= 0.5 + 0.5 * tl.erf(value * 0.7071067811865476)
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(y)) / 2 is sigmoid(2y).
        value *= tl.sigmoid(1.5957691216057308 * (value + 0.044715 * value * value * value))
    else:
        value = tl.where(value < 0, 0.0, value * value if ACTIVATION == "relu2" else value)
    tl.store(out + token * WIDTH + columns, value * up, inside)
