"""Draws a token from each line of scores, and appends it to its row.

The token is the argmax of the scores plus Gumbel noise, which follows their softmax exactly. The noise
is a hash of seed, position and token, so there is no generator whose state a neighbour could disturb.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from cypris_kernels import card
from cypris_kernels.card import await_inputs
from cypris_kernels.sampling.history import IN_OUTPUT, History, drafts_before

GREEDY = -1  # In place of a seed.
NO_TOKEN = -1  # Picked from a line whose best score is not finite, or that holds a NaN.
BLOCK = 2048


def pick(out: Tensor, scores: Tensor, rows: Tensor, seeds: Tensor, history: History) -> None:
    """out is [samples] int32 and seeds [rows] int64. A row gets token 0 in place of NO_TOKEN.

    Lines that may be ahead change no row: that is left to `drafts`.
    """
    (pick_triton if scores.is_cuda else pick_reference)(out, scores, rows, seeds, history)


def pick_reference(out: Tensor, scores: Tensor, rows: Tensor, seeds: Tensor, history: History) -> None:
    positions = history.positions(rows)
    for line, seed, position in zip(scores, seeds[rows], positions, strict=True):
        if seed != GREEDY:
            line += _noise_reference(seed, position.long(), torch.arange(len(line), device=line.device))
    best, tokens = scores.max(dim=1)
    out.copy_(torch.where(best.isfinite(), tokens, NO_TOKEN))
    if history.ahead is None:
        history.tokens[rows, positions] = out.clamp(min=0)
        history.seen[rows, out.clamp(min=0)] += IN_OUTPUT


def _noise_reference(seed: Tensor, position: Tensor, tokens: Tensor) -> Tensor:
    return -(-(-uniform_reference(seed, position, tokens)).log1p()).log()


def uniform_reference(seed: Tensor, position: Tensor, tokens: Tensor) -> Tensor:
    def mix(x: Tensor) -> Tensor:
        for shift, factor in ((16, 0x21F0AAAD), (15, 0x735A2D97)):
            x = ((x ^ (x >> shift)) * factor) & 0xFFFFFFFF
        return x ^ (x >> 15)

    low = mix(mix(seed & 0xFFFFFFFF) ^ position)
    high = mix(mix((seed >> 32) ^ low) ^ position)
    return ((mix(mix(tokens ^ low) ^ high).float() + 0.5) * 2.0**-32).clamp(max=1 - 2.0**-24)


def pick_triton(out: Tensor, scores: Tensor, rows: Tensor, seeds: Tensor, history: History) -> None:
    samples, vocab = scores.shape
    blocks = triton.cdiv(vocab, BLOCK)
    peaks, winners = scores.new_empty(samples, blocks), rows.new_empty(samples, blocks)
    _pick_in_blocks[(samples, blocks)](
        peaks, winners, scores, rows, seeds, history.lengths, history.ahead, vocab, BLOCK, **card.early_launch()
    )
    _append_best[(samples,)](
        out,
        peaks,
        winners,
        rows,
        history.tokens,
        history.tokens.stride(0),
        history.lengths,
        history.seen,
        APPENDS=history.ahead is None,
        VOCAB=vocab,
        BLOCKS=blocks,
        PADDED_BLOCKS=triton.next_power_of_2(blocks),
        NO_TOKEN=NO_TOKEN,
        IN_OUTPUT=IN_OUTPUT,
        num_warps=1,
        **card.early_launch(),
    )


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x21F0AAAD
    x = (x ^ (x >> 15)) * 0x735A2D97
    return x ^ (x >> 15)


@triton.jit
def uniform(seed: tl.tensor, position: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    low = _mix(_mix(seed.to(tl.uint32)) ^ position)
    high = _mix(_mix((seed >> 32).to(tl.uint32) ^ low) ^ position)
    return tl.minimum((_mix(_mix(tokens ^ low) ^ high).to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)


@triton.jit
def _noise(seed: tl.tensor, position: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    drawn = uniform(seed, position, tokens)
    # Small draws make the large noise that lets a rare token win, so they must keep their precision.
    series = drawn * (1 + drawn * (0.5 + drawn / 3))
    return -tl.log(tl.where(drawn < 0.01, series, -tl.log(1 - drawn)))


@triton.jit
def _pick_in_blocks(
    peaks: tl.tensor,
    winners: tl.tensor,
    scores: tl.tensor,
    rows: tl.tensor,
    seeds: tl.tensor,
    lengths: tl.tensor,
    ahead: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    sample, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    row = tl.load(rows + sample)
    seed, position = tl.load(seeds + row), tl.load(lengths + row) + drafts_before(ahead, sample)
    await_inputs(EARLY)
    tokens = block * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(scores + sample * VOCAB + tokens, tokens < VOCAB, float("-inf"))
    if seed >= 0:
        x += _noise(seed, position.to(tl.uint32), tokens.to(tl.uint32))
    peak, winner = tl.max(tl.where(x == x, x, float("inf")), 0, return_indices=True)
    tl.store(peaks + sample * tl.num_programs(1) + block, peak)
    tl.store(winners + sample * tl.num_programs(1) + block, block * BLOCK + winner)


@triton.jit(do_not_specialize=["tokens_stride"])
def _append_best(
    out: tl.tensor,
    peaks: tl.tensor,
    winners: tl.tensor,
    rows: tl.tensor,
    tokens: tl.tensor,
    tokens_stride: int,
    lengths: tl.tensor,
    seen: tl.tensor,
    APPENDS: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCKS: tl.constexpr,
    PADDED_BLOCKS: tl.constexpr,
    NO_TOKEN: tl.constexpr,
    IN_OUTPUT: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    sample = tl.program_id(0)
    row = tl.load(rows + sample).to(tl.int64)
    position = tl.load(lengths + row)
    await_inputs(EARLY)
    blocks = tl.arange(0, PADDED_BLOCKS)
    peak, block = tl.max(tl.load(peaks + sample * BLOCKS + blocks, blocks < BLOCKS, float("-inf")), 0, True)
    finite = tl.abs(peak) < float("inf")
    token = tl.where(finite, tl.load(winners + sample * BLOCKS + block), 0)
    tl.store(out + sample, tl.where(finite, token, NO_TOKEN))
    if APPENDS:
        tl.store(tokens + row * tokens_stride + position, token)
        tl.atomic_add(seen + row * VOCAB + token, IN_OUTPUT, sem="relaxed")
