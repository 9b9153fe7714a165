"""DRY and no-repeat n-gram: both act on tokens that would continue a repeat.

A token's match is the longest end of the history that was followed by that token before. Matches are followed only
up to a limit, so the work is at most the history's length times that.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from cypris_kernels.sampling.bans import contains, contains_reference

LONGEST_MATCH = tl.constexpr(128)
LARGEST_PENALTY = tl.constexpr(1e4)  # As good as a ban, yet tokens that all get it keep their order.
NO_MATCH = tl.constexpr(-1)
STRIDE = tl.constexpr(4)  # Tokens compared between two looks at whether any match goes on.


def match_reference(history: Tensor, shortest: int, longest: int, vocab: int) -> Tensor:
    """Each token's match, if it has one of at least `shortest`."""
    found, going = torch.zeros_like(history), torch.ones_like(history, dtype=torch.bool)
    for back in range(1, min(longest + 1, len(history))):
        going = going[1:] & (history[:-back] == history[-back])  # For the positions from `back` on.
        if not going.any():
            break
        found[back:] += going
    found.masked_fill_(found < shortest, NO_MATCH.value)
    return history.new_full([vocab], NO_MATCH.value).scatter_reduce_(0, history.long(), found, "amax")


@triton.jit
def match(
    matches: tl.tensor,
    history: tl.tensor,
    length: tl.tensor,
    shortest: tl.tensor,
    longest: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Only the tokens of the history get an entry: the rest of `matches` stays as it is."""
    for first in range(0, length, BLOCK):
        positions = first + tl.arange(0, BLOCK)
        tl.store(matches + tl.load(history + positions, positions < length, 0), NO_MATCH, positions < length)
    tl.debug_barrier()
    for first in range(0, length, BLOCK):
        positions = first + tl.arange(0, BLOCK)
        limits = tl.where(positions < length, tl.minimum(positions, longest), NO_MATCH)
        found, compared = tl.minimum(limits, 0), 0
        while tl.max(found) == compared:
            for _ in tl.static_range(STRIDE):
                earlier = tl.load(history + positions - compared - 1, compared < limits, -1)
                last = tl.load(history + tl.maximum(length - compared - 1, 0))
                found += ((found == compared) & (earlier == last)).to(tl.int32)
                compared += 1
        counts = found >= shortest
        tl.atomic_max(matches + tl.load(history + positions, counts, 0), found, counts, sem="relaxed")
    tl.debug_barrier()


def unbroken_reference(history: Tensor, breakers: Tensor) -> int:
    """How long a match can be without holding a breaker."""
    return int((~contains_reference(breakers, history[-LONGEST_MATCH.value :].flip(0))).cumprod(0).sum())


@triton.jit
def unbroken(history: tl.tensor, length: tl.tensor, breakers: tl.tensor) -> tl.tensor:
    back = tl.arange(0, LONGEST_MATCH)
    broken = contains(breakers, tl.load(history + length - 1 - back, back < length, 0), back < length)
    return tl.min(tl.where(broken, back, LONGEST_MATCH))


def dry_reference(
    line: Tensor, matches: Tensor, breakers: Tensor, multiplier: float, base: float, allowed: float
) -> None:
    """Breakers are spared: they close the quotes, lines and names that do repeat."""
    (tokens,) = (matches != NO_MATCH.value).nonzero(as_tuple=True)
    tokens = tokens[~contains_reference(breakers, tokens)]
    line[tokens] -= (multiplier * base ** (matches[tokens].double() - allowed)).clamp(max=LARGEST_PENALTY.value).float()


@triton.jit
def dry(
    line: tl.tensor,
    matches: tl.tensor,
    breakers: tl.tensor,
    history: tl.tensor,
    length: tl.tensor,
    multiplier: tl.tensor,
    base: tl.tensor,
    allowed: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    last = tl.load(history + length - 1)
    for first in range(1, length, BLOCK):
        positions = first + tl.arange(0, BLOCK)
        follows = tl.load(history + positions - 1, positions < length, -1) == last
        tokens = tl.load(history + positions, follows, 0)
        # Of a token's positions, the one that gets its match applies the penalty.
        found = tl.atomic_xchg(matches + tokens, tl.full([BLOCK], NO_MATCH, tl.int32), follows, sem="relaxed")
        applies = follows & (found != NO_MATCH) & ~contains(breakers, tokens, follows)
        penalty = tl.minimum(multiplier * tl.exp((found - allowed) * tl.log(base)), LARGEST_PENALTY)
        tl.store(line + tokens, tl.load(line + tokens, applies) - penalty, applies)


def no_repeat_reference(line: Tensor, matches: Tensor) -> None:
    """Bans the tokens that have a match, unless no other is left."""
    if ((matches == NO_MATCH.value) & (line > -torch.inf)).any():
        line[matches != NO_MATCH.value] -= torch.inf


@triton.jit
def no_repeat(line: tl.tensor, matches: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """It reads all of `matches`, past the first-level cache, which atomics do not update."""
    lanes, searched, others = tl.arange(0, BLOCK), 0, 0
    while (others == 0) & (searched < VOCAB):
        inside = searched + lanes < VOCAB
        free = tl.load(matches + searched + lanes, inside, 0, cache_modifier=".cg") == NO_MATCH
        others = tl.max((free & (tl.load(line + searched + lanes, inside) > float("-inf"))).to(tl.int32))
        searched += BLOCK
    if others > 0:
        for first in range(0, VOCAB, BLOCK):
            inside = first + lanes < VOCAB
            free = tl.load(matches + first + lanes, inside, cache_modifier=".cg") == NO_MATCH
            x = tl.load(line + first + lanes, inside)
            tl.store(line + first + lanes, x + tl.where(free, 0.0, float("-inf")), inside)
