"""Compiles every kernel for a card that is not there: python -m tests.support.compile_for CARD."""

import itertools
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from cypris_kernels import card
from cypris_kernels.activation import silu_gate_triton
from cypris_kernels.attention import paged_attention_triton
from cypris_kernels.linear.gated import fills_the_card, gated_linear_triton
from cypris_kernels.linear.streaming import linear_triton
from cypris_kernels.linear.tiles import linear_tile
from cypris_kernels.norm import add_rms_norm_triton
from cypris_kernels.packed.decode import dequantize_triton
from cypris_kernels.packed.gpu import packed_linear_triton
from cypris_kernels.packed.hopper import hopper_linear
from cypris_kernels.packed.inputs import narrow_triton
from cypris_kernels.packed.tiles import NARROW_SHAPES, UNPACKING_SHAPES, HopperTile
from cypris_kernels.rope import HeadNorm, rope_and_store_triton
from cypris_kernels.sampling.bias import Biases, add_bias_triton
from cypris_kernels.sampling.penalties import penalize_and_scale_triton
from cypris_kernels.sampling.pick import History, pick_triton
from cypris_kernels.sampling.truncate import truncate_triton
from tests.support.assembly import overwritten_operands
from tests.support.packed import random_packed
from tests.support.paged import paged_step

CARDS = {
    "sm_80": (GPUTarget("cuda", 80, 32), card.Card("sm_80", 108, 163 * 1024)),
    "sm_86": (GPUTarget("cuda", 86, 32), card.RTX_3090),
    "sm_89": (GPUTarget("cuda", 89, 32), card.Card("sm_89", 128, 99 * 1024)),
    "sm_90": (GPUTarget("cuda", 90, 32), card.Card("sm_90", 132, 227 * 1024)),
    "gfx942": (GPUTarget("hip", "gfx942", 64), card.Card("gfx942", 304, 64 * 1024)),
}


class AbsentDriver:
    def __init__(self, target):
        self.get_current_target = lambda: target
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


def compile_instead_of_launching(name):
    """Returns the list that the compiled kernels are added to."""
    target, pretended = CARDS[name]
    triton.runtime.driver.set_active(AbsentDriver(target))
    card.current = lambda: pretended
    compiled = []
    JITFunction.__getitem__ = lambda kernel, grid: (
        lambda *arguments, **options: compiled.append(kernel.warmup(*arguments, grid=grid, **options))
    )
    return compiled


def launch_packed():
    forms = [{"bits": 4}, {"bits": 3, "shift": "zeros"}, {"bits": 6, "stepped": True}, {"bits": 8, "kind": "float8"}]
    forms += [{"bits": 4, "kind": "row tables"}, {"bits": 2, "shift": "offsets", "stepped": True}]
    for form, dtype in zip(forms, itertools.cycle([torch.float16, torch.bfloat16])):
        weight = random_packed(256, 1000, 1024, 32, **form)
        for tokens in (1, 16, 64, 300):
            packed_linear_triton(torch.empty(tokens, 1000, dtype=dtype), weight, None, True)
        dequantize_triton(weight, dtype, torch.empty(3, dtype=torch.int32))
    if card.current().hopper:
        x, weight = torch.empty(256, 1024, dtype=torch.float16), random_packed(256, 1024, 1024, 128, bits=4)
        for shape in UNPACKING_SHAPES:
            hopper_linear(x, x, None, weight, None, True, HopperTile(shape))
        weight = random_packed(256, 1024, 1024, 1024, bits=8)
        for shape, dtype in zip(NARROW_SHAPES, itertools.cycle([torch.int8, torch.float8_e4m3fn])):
            hopper_linear(x, *narrow_triton(x, dtype, 1.0), weight, None, True, HopperTile(shape))


def launch_everything():
    half = torch.bfloat16
    shapes = [(32, 8, 128, half, 64, None), (9, 3, 64, torch.float16, 16, 100), (8, 4, 256, half, 64, None)]
    for heads, kv_heads, size, dtype, page_size, window in [*shapes, (4, 2, 128, torch.float32, 64, None)]:
        prefixes = [] if window else [([0, 1, 2], 4096)]
        step = paged_step(
            [(1, 4100)] * 3 + [(2, 2)], heads, kv_heads, size, dtype, page_size, window, prefixes=prefixes
        )
        paged_attention_triton(step.queries, 0.1, step.tokens, step.cache, step.work)
        qkv, gain = torch.empty(5, (heads + 2 * kv_heads) * size, dtype=dtype), torch.empty(size, dtype=dtype)
        norm = HeadNorm(gain, gain, 0.1) if window else None
        rope_and_store_triton(qkv, torch.empty(9, size), norm, step.tokens, step.cache)

    x = torch.empty(1, 4096, dtype=half)
    add_rms_norm_triton(x, x, x[0], 0.1)
    silu_gate_triton(x)
    for outputs, inputs, gated in [(6144, 4096, False), (4096, 14336, False), (28672, 4096, True), (1024, 2048, False)]:
        weight = torch.empty(outputs, inputs, dtype=half)
        for tokens in (1, 32, 64, 128):
            if tile := linear_tile(tokens, weight, gated):
                linear_triton(torch.empty(tokens, inputs, dtype=half), weight, None, gated, tile)
        if gated and fills_the_card(2048, weight):
            gated_linear_triton(torch.empty(2048, inputs, dtype=half), weight)

    launch_packed()

    scores, ints = torch.empty(1, 128256), torch.empty(1, 1024, dtype=torch.int32)
    add_bias_triton(scores, ints, Biases(ints, ints, scores))
    penalize_and_scale_triton(scores, ints, scores, ints)
    truncate_triton(scores, ints, scores)
    pick_triton(ints, scores, ints, ints.long(), History(ints, ints, ints))


if __name__ == "__main__":
    kernels = compile_instead_of_launching(sys.argv[1])
    launch_everything()
    for kernel in kernels:
        print(kernel.name, kernel.metadata.shared, len(overwritten_operands(kernel)) if kernel.name == "_hopper" else 0)
