"""Applies each row's own chain of samplers, in that row's order. One program walks one chain."""

import math
from dataclasses import dataclass
from enum import IntEnum

import triton
import triton.language as tl
from torch import Tensor

from cypris_kernels import card
from cypris_kernels.card import await_inputs
from cypris_kernels.sampling import bans, curves, cutoffs, repeats, truncate
from cypris_kernels.sampling.draw import draw, draw_reference
from cypris_kernels.sampling.history import History, drafts_before
from cypris_kernels.sampling.lines import (
    Summary,
    fill,
    keep_between,
    keep_between_reference,
    summarize,
    summarize_reference,
)
from cypris_kernels.sampling.penalties import penalize_block, penalize_line_reference
from cypris_kernels.sampling.pick import uniform, uniform_reference
from cypris_kernels.sampling.tail_free import tail_free, tail_free_reference
from cypris_kernels.sampling.typical import typical, typical_reference

BLOCK = 8192
LINK_FIELDS = tl.constexpr(5)
# They stand in for a token in the noise's hash, and no vocabulary reaches them.
COIN, DRAW = tl.constexpr(2**31 - 1), tl.constexpr(2**31 - 2)


class Op(IntEnum):
    """A link is one of these and four numbers. Triton's cache does not see the values, so they must not change."""

    END = 0
    MASK = 1  # whether it is the line's, and not the row's
    BAN = 2  # lines of targets, lines of conditions
    DRY = 3  # multiplier, base, allowed length, tokens searched
    NO_REPEAT = 4  # size of the n-gram
    SCALE = 5  # repetition, presence, frequency, divisor
    TRUNCATE = 6  # top_k, top_p, min_p
    # From here on they need the line's summary,
    DYNAMIC_TEMPERATURE = 7  # lowest, highest, exponent
    SMOOTH = 8  # factor, curve
    DRAW = 9  # skew, mirostat's tau and eta
    # and from here on they keep a range of scores.
    TOP_A = 10
    EPSILON = 11
    ETA = 12
    NSIGMA = 13
    MIROSTAT = 14
    TAIL_FREE = 15
    TYPICAL = 16
    XTC = 17  # threshold, probability


@dataclass(frozen=True)
class Chains:
    links: Tensor  # [rows, links, LINK_FIELDS] float32. Each row's end in END.
    seeds: Tensor  # [rows] int64
    mus: Tensor  # [rows] float32: mirostat's, which DRAW updates.
    starts: Tensor  # [rows] int32: the tokens before these positions are part of no repeat.
    masks: Tensor  # [rows, words] int32: sets of tokens,
    breakers: Tensor  # likewise.
    ban_targets: Tensor  # [rows, capacity, TARGET_FIELDS] int32
    ban_conditions: Tensor  # [rows, capacity, CONDITION_FIELDS] int32
    line_masks: Tensor  # [samples, words] int32


def run_chains(scores: Tensor, rows: Tensor, chains: Chains, history: History) -> None:
    """Filters keep at least one token. A line from which no token can be picked stays so."""
    (run_chains_triton if scores.is_cuda else run_chains_reference)(scores, rows, chains, history)


def run_chains_reference(scores: Tensor, rows: Tensor, chains: Chains, history: History) -> None:
    for sample, (row, position) in enumerate(zip(rows.tolist(), history.positions(rows).tolist(), strict=True)):
        line, past = scores[sample], history.tokens[row, :position]
        for op, *numbers in chains.links[row].tolist():
            if op == Op.END:
                break
            if op == Op.MASK:
                bans.mask_reference(line, chains.line_masks[sample] if numbers[0] else chains.masks[row])
            elif op == Op.SCALE:
                penalize_line_reference(line, history, row, sample, numbers)
            elif op < Op.DYNAMIC_TEMPERATURE:
                _apply_reference(line, Op(op), numbers, row, chains, past)
            elif op != Op.XTC or _uniform_reference(chains, row, past, COIN.value) < numbers[1]:
                _apply_summarized_reference(line, Op(op), numbers, row, chains, past)


def _uniform_reference(chains: Chains, row: int, past: Tensor, stream: int) -> float:
    position, token = chains.seeds.new_tensor([len(past), stream])
    return float(uniform_reference(chains.seeds[row], position, token))


def _apply_reference(line: Tensor, op: Op, numbers: list[float], row: int, chains: Chains, past: Tensor) -> None:
    (a, b, c, d), text = numbers, past[chains.starts[row] :]
    if op == Op.BAN:
        bans.ban_reference(line, past, chains.ban_targets[row, : int(a)], chains.ban_conditions[row, : int(b)])
    elif op == Op.DRY:
        longest = repeats.unbroken_reference(text, chains.breakers[row])
        matches = repeats.match_reference(text[-int(d) :], max(int(c), 1), longest, len(line))
        repeats.dry_reference(line, matches, chains.breakers[row], a, b, c)
    elif op == Op.NO_REPEAT:
        repeats.no_repeat_reference(line, repeats.match_reference(text, int(a) - 1, int(a) - 1, len(line)))
    else:
        truncate.truncate_reference(line[None], past.new_zeros(1), line.new_tensor([[a, b, c]]))


def _apply_summarized_reference(
    line: Tensor, op: Op, numbers: list[float], row: int, chains: Chains, past: Tensor
) -> None:
    (a, b, c, _), summary = numbers, summarize_reference(line)
    if math.isnan(summary.log_total):
        return
    if op == Op.DYNAMIC_TEMPERATURE:
        line /= curves.dynamic_temperature_reference(summary, a, b, c)
    elif op == Op.SMOOTH:
        curves.smooth_reference(line, summary.peak, a, b)
    elif op == Op.DRAW:
        chains.mus[row] -= c * (draw_reference(line, summary, _uniform_reference(chains, row, past, DRAW.value), a) - b)
    else:
        low, high = _range_reference(line, op, summary, float(chains.mus[row]) if op == Op.MIROSTAT else a)
        keep_between_reference(line, min(low, summary.peak), high)


def _range_reference(line: Tensor, op: Op, summary: Summary, setting: float) -> tuple[float, float]:
    if op == Op.TYPICAL:
        return typical_reference(line, summary, setting)
    if op == Op.XTC:
        return -math.inf, cutoffs.xtc_reference(line, summary, setting)
    if op == Op.TAIL_FREE:
        return tail_free_reference(line, setting), math.inf
    lowest = {
        Op.TOP_A: cutoffs.top_a_reference,
        Op.EPSILON: cutoffs.epsilon_reference,
        Op.ETA: cutoffs.eta_reference,
        Op.NSIGMA: cutoffs.nsigma_reference,
        Op.MIROSTAT: cutoffs.mirostat_reference,
    }
    return lowest[op](summary, setting), math.inf


def run_chains_triton(scores: Tensor, rows: Tensor, chains: Chains, history: History) -> None:
    (samples, vocab), most_bans = scores.shape, chains.ban_targets.shape[1]
    _run_chains[(samples,)](
        scores,
        scores.new_empty(samples, max(vocab, most_bans)),
        rows,
        **vars(chains),
        **vars(history),
        tokens_stride=history.tokens.stride(0),
        VOCAB=vocab,
        LINKS=chains.links.shape[1],
        MOST_BANS=most_bans,
        MOST_CONDITIONS=chains.ban_conditions.shape[1],
        OP=Op,
        BLOCK=BLOCK,
        SCAN_BLOCK=truncate.BLOCK,
        SMALL_BLOCK=truncate.SEARCH_BLOCK,
        num_warps=truncate.WARPS,
        **card.early_launch(),
    )


@triton.jit(do_not_specialize=["tokens_stride"])
def _run_chains(
    scores: tl.tensor,
    scratch: tl.tensor,
    rows: tl.tensor,
    links: tl.tensor,
    seeds: tl.tensor,
    mus: tl.tensor,
    starts: tl.tensor,
    masks: tl.tensor,
    breakers: tl.tensor,
    ban_targets: tl.tensor,
    ban_conditions: tl.tensor,
    line_masks: tl.tensor,
    tokens: tl.tensor,
    lengths: tl.tensor,
    seen: tl.tensor,
    ahead: tl.tensor,
    tokens_stride: int,
    VOCAB: tl.constexpr,
    LINKS: tl.constexpr,
    MOST_BANS: tl.constexpr,
    MOST_CONDITIONS: tl.constexpr,
    OP: tl.constexpr,
    BLOCK: tl.constexpr,
    SCAN_BLOCK: tl.constexpr,
    SMALL_BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_inputs(EARLY)
    sample = tl.program_id(0).to(tl.int64)
    row = tl.load(rows + sample).to(tl.int64)
    line, spare = scores + sample * VOCAB, scratch + sample * max(VOCAB, MOST_BANS)
    marks, words = spare.to(tl.pointer_type(tl.int32)), (VOCAB + 31) // 32
    past, known, seed = tokens + row * tokens_stride, tl.load(lengths + row), tl.load(seeds + row)
    drafts = drafts_before(ahead, sample)
    length = known + drafts
    link = links + row * LINKS * LINK_FIELDS
    while tl.load(link) != OP.END.value:
        op = tl.load(link).to(tl.int32)
        a, b, c, d = tl.load(link + 1), tl.load(link + 2), tl.load(link + 3), tl.load(link + 4)
        chance = uniform(seed, length.to(tl.uint32), tl.where(op == OP.XTC.value, COIN, DRAW).to(tl.uint32))
        if op == OP.MASK.value:
            bits = masks + row * words
            if a != 0:
                bits = line_masks + sample * words
            bans.mask(line, bits, VOCAB, SCAN_BLOCK)
        elif op == OP.BAN.value:
            targets = ban_targets + row * MOST_BANS * bans.TARGET_FIELDS
            conditions = ban_conditions + row * MOST_CONDITIONS * bans.CONDITION_FIELDS
            bans.ban(
                line, marks, past, length, targets, a.to(tl.int32), conditions, b.to(tl.int32), MOST_BANS, SMALL_BLOCK
            )
        elif op <= OP.NO_REPEAT.value:
            start, own, is_dry = tl.load(starts + row), breakers + row * words, op == OP.DRY.value
            _repeats(line, marks, past + start, length - start, own, is_dry, a, b, c, d, VOCAB, SCAN_BLOCK)
        elif op == OP.SCALE.value:
            for first in range(0, VOCAB, BLOCK):
                block = first + tl.arange(0, BLOCK)
                penalize_block(line, seen + row * VOCAB, past + known, drafts, block, a, b, c, d, VOCAB)
        elif op == OP.TRUNCATE.value:
            truncate.truncate_line(line, spare, a, b, c, VOCAB, SCAN_BLOCK, SMALL_BLOCK)
        elif (op != OP.XTC.value) | (chance < b):
            _apply_summarized(line, spare, mus + row, chance, op, a, b, c, VOCAB, OP, BLOCK, SCAN_BLOCK, SMALL_BLOCK)
        link += LINK_FIELDS
        tl.debug_barrier()


@triton.jit
def _repeats(
    line: tl.tensor,
    matches: tl.tensor,
    past: tl.tensor,
    length: tl.tensor,
    breakers: tl.tensor,
    is_dry: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    d: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    searched, shortest, longest = length, a.to(tl.int32) - 1, a.to(tl.int32) - 1
    if is_dry:
        searched, shortest = tl.minimum(length, d.to(tl.int32)), tl.maximum(c.to(tl.int32), 1)
        longest = repeats.unbroken(past, length, breakers)
    else:
        fill(matches, repeats.NO_MATCH, VOCAB, BLOCK)
    history = past + length - searched
    repeats.match(matches, history, searched, shortest, longest, BLOCK)
    if is_dry:
        repeats.dry(line, matches, breakers, history, searched, a, b, c, BLOCK)
    else:
        repeats.no_repeat(line, matches, VOCAB, BLOCK)


@triton.jit
def _apply_summarized(
    line: tl.tensor,
    spare: tl.tensor,
    mu_place: tl.tensor,
    chance: tl.tensor,
    op: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    VOCAB: tl.constexpr,
    OP: tl.constexpr,
    BLOCK: tl.constexpr,
    SCAN_BLOCK: tl.constexpr,
    SMALL_BLOCK: tl.constexpr,
) -> None:
    mu = tl.load(mu_place)
    peak, log_total, entropy, unmasked, deviation = summarize(line, VOCAB, SCAN_BLOCK)
    if log_total != log_total:
        pass
    elif op == OP.DYNAMIC_TEMPERATURE.value:
        curves.divide(line, curves.dynamic_temperature(entropy, unmasked, a, b, c), VOCAB, BLOCK)
    elif op == OP.SMOOTH.value:
        curves.smooth(line, peak, a, b, VOCAB, BLOCK)
    elif op == OP.DRAW.value:
        tl.store(mu_place, mu - c * (draw(line, log_total, chance, a, VOCAB, SCAN_BLOCK) - b))
    else:
        low, high = float("-inf"), float("inf")
        if op == OP.TOP_A.value:
            low = cutoffs.top_a(peak, log_total, a)
        elif op == OP.EPSILON.value:
            low = cutoffs.epsilon(log_total, a)
        elif op == OP.ETA.value:
            low = cutoffs.eta(log_total, entropy, a)
        elif op == OP.NSIGMA.value:
            low = cutoffs.nsigma(peak, deviation, a)
        elif op == OP.MIROSTAT.value:
            low = cutoffs.mirostat(log_total, mu)
        elif op == OP.TAIL_FREE.value:
            low = tail_free(line, spare, peak, unmasked, a, VOCAB, SCAN_BLOCK, SMALL_BLOCK)
        elif op == OP.TYPICAL.value:
            low, high = typical(line, spare, peak, log_total, entropy, a, VOCAB, SCAN_BLOCK)
        else:
            high = cutoffs.xtc(line, log_total, a, VOCAB, BLOCK)
        if (low > float("-inf")) | (high < peak):
            keep_between(line, tl.minimum(low, peak), high, VOCAB, BLOCK)
