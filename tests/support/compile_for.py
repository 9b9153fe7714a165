"""Compiles every kernel for a card that is not there: python -m tests.support.compile_for CARD."""

import itertools
import re
import sys
from dataclasses import replace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from cypris_kernels import card, invariance
from cypris_kernels.activation import ACTIVATIONS, activate_triton
from cypris_kernels.attention import paged_attention_triton
from cypris_kernels.experts import Clamp
from cypris_kernels.experts.gpu import mix_chosen
from cypris_kernels.experts.routing import Choice, route_triton
from cypris_kernels.experts.tiles import HOPPER_SHAPES
from cypris_kernels.latent import LatentInputs, multiply_heads_triton, store_latents_triton
from cypris_kernels.linear import linear_triton
from cypris_kernels.linear.persistent import persistent_linear
from cypris_kernels.linear.tiles import PERSISTENT_TILES, linear_tile
from cypris_kernels.lora.gpu import add_low_rank_triton
from cypris_kernels.lora.slots import Site
from cypris_kernels.lora.tables import adapt_embeddings_triton, replace_logits_triton
from cypris_kernels.mamba.convolution import convolve_triton
from cypris_kernels.mamba.scan import selective_scan_triton
from cypris_kernels.mamba.selection import split_and_norm_triton
from cypris_kernels.ngram import look_up_drafts_triton
from cypris_kernels.norm import NormStyle, add_norm_triton
from cypris_kernels.packed.decode import dequantize_triton
from cypris_kernels.packed.gpu import packed_linear_triton
from cypris_kernels.packed.hopper import hopper_linear
from cypris_kernels.packed.inputs import narrow_triton
from cypris_kernels.packed.tiles import NARROW_SHAPES, UNPACKING_SHAPES, HopperTile
from cypris_kernels.paged import Tokens
from cypris_kernels.paged_lines import move_lines_triton
from cypris_kernels.pooling import RUN_FIELDS, pool_runs_triton
from cypris_kernels.rope import HeadNorm, rope_and_store_triton
from cypris_kernels.sampling.bias import Biases, add_bias_triton
from cypris_kernels.sampling.chain import run_chains_triton
from cypris_kernels.sampling.drafts import accept_triton, place_triton
from cypris_kernels.sampling.history import History
from cypris_kernels.sampling.penalties import penalize_and_scale_triton
from cypris_kernels.sampling.pick import pick_triton
from cypris_kernels.sampling.truncate import truncate_triton
from cypris_kernels.swap import swap_pages_triton
from cypris_proto.sampling import Sampling
from tests.support.assembly import overwritten_operands
from tests.support.chains import chain_inputs
from tests.support.experts import random_experts, random_router
from tests.support.lora import random_slots, selection_of
from tests.support.mamba import runs_of, scan_inputs, scan_weights, stale_state
from tests.support.packed import MXFP4, random_packed
from tests.support.paged import paged_step, with_spans
from tests.support.rope import VARIANTS, random_head_norm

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


def launch_experts():
    """sm_80 and sm_89 have sm_86's tiles and instructions, and no less shared memory."""
    if card.current().architecture in ("sm_80", "sm_89"):
        return
    half, gptq = torch.bfloat16, {"bits": 4, "shift": "zeros"}
    for family, tokens in [("qwen3_moe", 1), ("deepseek_v3", 16), ("gpt_oss", 600)]:
        route_triton(torch.empty(tokens, 2048, dtype=half), random_router(family, 2048, half))
    x, choice = torch.empty(2, 2048, dtype=half), Choice(torch.empty(2, 8, dtype=torch.int32), torch.empty(2, 8))
    plain = random_experts(1, 2048, 768, half)
    packed = random_experts(1, 2048, 768, half, (gptq, MXFP4), Clamp(7.0, 1.702), with_bias=True, own_orders=True)
    for height in (1, 16, 64, 128):
        mix_chosen(x, choice, plain, None, height)
    for height in (1, *HOPPER_SHAPES) if card.current().hopper else (1, 64):
        mix_chosen(x, choice, packed, x, height)
    if card.current().hopper:
        mix_chosen(x, choice, random_experts(1, 2048, 768, half, ({"bits": 4, "kind": "row tables"}, None)), x, 128)


def launch_attention(heads, kv_heads, size, dtype, page_size, window=None, float8=None, soft_cap=None):
    sequences, prefixes = [(1, 4100)] * 3 + [(2, 2)], [] if window else [([0, 1, 2], 4096)]
    step = paged_step(sequences, heads, kv_heads, size, dtype, page_size, window, prefixes=prefixes, float8=float8)
    sinks = torch.empty(heads, dtype=dtype) if soft_cap else None
    paged_attention_triton(step.queries, 0.1, step.tokens, step.cache, step.work, soft_cap, sinks)
    qkv, gain = torch.empty(5, (heads + 2 * kv_heads) * size, dtype=dtype), torch.empty(size, dtype=dtype)
    norm = HeadNorm(gain, gain, 0.1) if window else None
    rope_and_store_triton(qkv, torch.empty(9, size), norm, step.tokens, step.cache)


def launch_encoder(heads, kv_heads, size, dtype, window=None, float8=None):
    step = with_spans(paged_step([(2, 2)], heads, kv_heads, size, dtype, 64, window, float8=float8), [[(0, 2)]])
    tokens, qkv = replace(step.tokens, angle_lines=step.tokens.rows), torch.empty(2, (heads + 2 * kv_heads) * size)
    rope_and_store_triton(qkv.to(dtype), torch.empty(2, size), None, tokens, step.cache)
    paged_attention_triton(step.queries, 0.1, tokens, step.cache, step.work)
    for largest in (False, True):
        pool_runs_triton(qkv, qkv.to(dtype), torch.empty(1, RUN_FIELDS, dtype=torch.int32), largest)


def launch_rope(turning=64, interleaved=False, **norm):
    step, qkv = paged_step([(2, 2)], 8, 2, 64, torch.bfloat16, 64), torch.empty(2, 12 * 64, dtype=torch.bfloat16)
    angles, norm = torch.empty(9, turning) if turning else None, random_head_norm(8, 2, 64, qkv.dtype, **norm)
    rope_and_store_triton(qkv, angles, norm, step.tokens, step.cache, interleaved)


def launch_latent_attention(float8):
    sequences, prefixes = [(1, 4100)] * 3 + [(2, 2)], [([0, 1, 2], 4096)]
    step = paged_step(sequences, 16, 1, 576, torch.bfloat16, 64, prefixes=prefixes, float8=float8, rotary=64)
    lines = step.queries
    paged_attention_triton(lines, 0.1, step.tokens, step.cache, step.work)
    store_latents_triton(lines, LatentInputs(lines, lines, lines, 0.1, lines.float(), True), step.tokens, step.cache)


def launch_mamba(channels=8192, dtype=torch.bfloat16):
    step = torch.zeros(3, dtype=torch.int32), stale_state(1, 19 * channels, 8, 2**15, 0), runs_of({0: 1, 1: 2})
    inputs = scan_inputs(3, channels, 16, dtype)
    convolve_triton(inputs.x, torch.empty(channels, 4, dtype=dtype), inputs.x[0], *step)
    selective_scan_triton(inputs, scan_weights(channels, 16, dtype), *step)
    split_and_norm_triton(torch.empty(3, 288, dtype=dtype), [inputs.x[0, :size] for size in (256, 16, 16)], 0.1)


def launch_sampling():
    scores, ints = torch.empty(1, 128256), torch.empty(1, 1024, dtype=torch.int32)
    add_bias_triton(scores, ints, Biases(ints, ints, scores))
    truncate_triton(scores, ints, scores)
    rows, chains, _ = chain_inputs([Sampling(tfs=0.5)], [[0]], scores.shape[1], 1)
    for history in (History(ints, ints, ints), History(ints, ints, ints, ints)):
        penalize_and_scale_triton(scores, ints, scores, history)
        run_chains_triton(scores, rows, chains, history)
        pick_triton(ints, scores, ints, ints.long(), history)
        place_triton(ints, ints, history)
    accept_triton(ints, ints, history, 4)


def launch_lora():
    for dtype, rank, tokens in [(torch.bfloat16, 16, 32), (torch.bfloat16, 64, 300), (torch.float32, 64, 300)]:
        selection = selection_of(random_slots([(8, 8)] * 4, [(rank,) * 4], dtype, extra=256), [0] * tokens)
        x = torch.empty(tokens, 4096, dtype=dtype)
        add_low_rank_triton(x.clone, x, Site(0, 4096, (2048, 1024, 1024)), selection, False)
        add_low_rank_triton(x.clone, x, Site(0, 4096, (2048, 2048)), selection, True)
    adapt_embeddings_triton(x, selection.token_slots, 50513, selection)
    replace_logits_triton(x, x, selection)


def launch_invariant():
    """Only what differs by more than a choice among the tiles above."""
    invariance.require(True)
    x, weight = torch.empty(2048, 4096, dtype=torch.bfloat16), torch.empty(4096, 4096, dtype=torch.bfloat16)
    for tokens in (1,) if card.current().hopper else (1, 200, 2048):
        linear_triton(x[:tokens], weight, weight[0], False)
    for tile in PERSISTENT_TILES if card.current().hopper else ():  # A bias takes shared memory too.
        persistent_linear(x, weight, weight[0], False, tile)
    heads = x.view(-1, 32, 128)
    multiply_heads_triton(heads, heads, weight.view(-1, 128, 128)[:32])
    step = paged_step([(1, 9), (2, 2)], 32, 8, 128, x.dtype, 64)
    if card.current().architecture in ("sm_86", "sm_90"):
        paged_attention_triton(step.queries, 0.1, step.tokens, step.cache, step.work)
    invariance.require(False)


def launch_everything():
    half = torch.bfloat16
    launch_attention(32, 8, 128, half, 64)
    launch_attention(9, 3, 64, torch.float16, 16, window=100)
    launch_attention(8, 4, 256, half, 64, soft_cap=50.0)
    launch_attention(4, 2, 128, torch.float32, 64)
    launch_attention(32, 8, 128, half, 64, float8=torch.float8_e4m3fn)
    launch_attention(8, 4, 256, torch.float32, 64, float8=torch.float8_e5m2)
    alone = paged_step([(1, 400)], 32, 8, 128, half, 64)  # The deep tile, where one is measured.
    paged_attention_triton(alone.queries, 0.1, alone.tokens, alone.cache, alone.work)
    launch_encoder(12, 12, 32, torch.float16)
    launch_encoder(12, 12, 64, torch.float32)
    launch_encoder(8, 4, 256, half, window=1024, float8=torch.float8_e4m3fn)
    launch_latent_attention(None)
    launch_latent_attention(torch.float8_e4m3fn)
    pages = torch.empty(3, 3, 4096, dtype=torch.int32)
    swap_pages_triton(pages, pages, torch.empty(1, 3, dtype=torch.int32))
    look_up_drafts_triton(pages[0], *pages[0], 1, 4, 5)
    for writes in (False, True):
        move_lines_triton(pages[0], pages[None], pages[0], Tokens(*pages[0, :2]), writes)

    x = torch.empty(1, 4096, dtype=half)
    add_norm_triton(x, x, x[0], 0.1)
    add_norm_triton(x, x, x[0], 0.1, NormStyle(True, True), x[0])
    for activation in sorted(set(ACTIVATIONS.values())):
        activate_triton(x, activation, activation != "relu2")
    for variant in ("command-r+", "persimmon", "no turning"):
        launch_rope(**VARIANTS[variant])
    for outputs, inputs, gated in [(6144, 4096, False), (4096, 14336, False), (28672, 4096, True), (1024, 2048, False)]:
        weight = torch.empty(outputs, inputs, dtype=half)
        for tokens in (1, 32, 64, 128, 2048):
            if linear_tile(tokens, weight, gated):
                linear_triton(torch.empty(tokens, inputs, dtype=half), weight, None, gated)

    launch_packed()
    launch_experts()
    launch_mamba()
    launch_lora()
    launch_sampling()
    if card.current().nvidia:
        launch_invariant()


def races_in(kernel):
    """Plain Triton cannot hold a register until the matrix instruction has read it, so that must read none."""
    if kernel.name in ("_matrix", "_multiply_groups", "_down", "_up"):
        return re.findall(r"wgmma.mma_async[^;]*\}, *\{", kernel.asm.get("ptx", ""))
    return overwritten_operands(kernel) if kernel.name.startswith("_hopper") else []


if __name__ == "__main__":
    kernels = compile_instead_of_launching(sys.argv[1])
    launch_everything()
    for kernel in kernels:
        print(kernel.name, kernel.metadata.shared, len(races_in(kernel)))
