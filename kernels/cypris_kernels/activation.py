"""The gated activation between an MLP's two matrix products."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from cypris_kernels import card
from cypris_kernels.card import await_inputs

BLOCK = 1024


def silu_gate(gate_up: Tensor) -> Tensor:
    """silu(gate) * up, for [tokens, 2 * width] that holds the gate and then the up projection."""
    return (silu_gate_triton if gate_up.is_cuda else silu_gate_reference)(gate_up)


def silu_gate_reference(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return torch.nn.functional.silu(gate) * up


def silu_gate_triton(gate_up: Tensor) -> Tensor:
    tokens, width = gate_up.shape[0], gate_up.shape[1] // 2
    out = gate_up.new_empty(tokens, width)
    _silu_gate[(tokens * triton.cdiv(width, BLOCK),)](out, gate_up, width, BLOCK, **card.early_launch())
    return out


@triton.jit
def _silu_gate(
    out: tl.tensor, gate_up: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr
) -> None:
    await_inputs(EARLY)
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // BLOCKS).to(tl.int64)
    columns = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gate = tl.load(gate_up + token * 2 * WIDTH + columns, inside).to(tl.float32)
    up = tl.load(gate_up + token * 2 * WIDTH + WIDTH + columns, inside).to(tl.float32)
    tl.store(out + token * WIDTH + columns, gate * tl.sigmoid(gate) * up, inside)
