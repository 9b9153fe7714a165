"""The draft length that gives a step the most tokens for its time."""

from typing import NamedTuple

from cypris_engine.drafting.costs import LoadCosts, Shape

LEAST_SPEEDUP = 1.02
LEAST_OF_BEST = 1 / 3  # A request whose chance is further below the best only makes the step dearer.


class Choice(NamedTuple):
    drafts: int = 0  # For each of the likeliest requests,
    takers: int = 0  # and how many those are.
    speedup: float = LEAST_SPEEDUP


def choose(chances: list[float], requests: int, room: int, most: int, costs: LoadCosts, *, may_try: bool) -> Choice:
    """`chances` are those of the step's requests that could have drafts, falling. `room` is for all their drafts.

    With `may_try` it considers shapes that were never measured, up to twice the longest that was.
    """
    most = min(most, 2 * max((shape.drafts for shape in costs.extras), default=1))
    best = Choice()
    chances = [chance for chance in chances if chance >= LEAST_OF_BEST * chances[0]]
    reached, gains = [1.0] * len(chances), [0.0] * len(chances)  # That all drafts so far are accepted; their tokens.
    for drafts in range(1, most + 1):
        if not (takers := min(len(chances), room // drafts)):
            break
        for index in range(takers):
            reached[index] *= chances[index]
            gains[index] += reached[index]
        shape = Shape.of(drafts, takers, requests)
        speedup = (1 + sum(gains[:takers]) / requests) / costs.ratio(shape)
        if speedup > best.speedup and (may_try or shape in costs.extras):
            best = Choice(drafts, takers, speedup)
    return best
