"""What drafts add to the time of a step, as measured between results."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

SMOOTHING = 0.25
OUTLIER = 2  # A step counts as at most this many times what was measured before: the machine may have been busy.
LEAST_PER_DRAFT = 0.005  # Of a plain step.
STEPS_BETWEEN_CHECKS = 64
FORGETTING = 0.1
SHARES = 4
HOPE = 0.3  # How far from in proportion a cost is guessed to be, as an exponent.


class Shape(NamedTuple):
    drafts: int
    share: int  # Of the step's requests that have them, from 1 to SHARES.

    @classmethod
    def of(cls, drafts: int, takers: int, requests: int) -> "Shape":
        return cls(drafts, math.ceil(SHARES * takers / requests))


@dataclass
class LoadCosts:
    """For steps with about the same number of requests.

    What drafts add is kept as a multiple of a plain step, which changes little as contexts grow.
    """

    pass_cost: float  # A first guess for each draft.
    plain_seconds: float = 0  # 0 until one was measured.
    extras: dict[Shape, float] = field(default_factory=dict)
    _doubted: set[Shape] = field(default_factory=set)  # Their first time was far above the guess, and was dropped.
    _since_plain: int = 0
    _steps: int = 0

    def wants_plain_step(self) -> bool:
        return not self.plain_seconds or self._since_plain >= STEPS_BETWEEN_CHECKS

    def count_step(self, *, plain: bool, in_credit: bool) -> None:
        """When it is planned. In credit, costs fade, so that a shape that once seemed dear gets another try."""
        self._since_plain = 0 if plain else self._since_plain + 1
        self._steps += in_credit
        if self._steps >= STEPS_BETWEEN_CHECKS:
            self._steps = 0
            self.extras = {shape: (1 - FORGETTING) * extra for shape, extra in self.extras.items()}

    def ratio(self, shape: Shape) -> float:
        """To a plain step. What was never measured is a hopeful guess from the nearest shape that was."""
        if shape in self.extras:
            extra = self.extras[shape]
        elif self.extras:
            scales = {other: math.prod(shape) / math.prod(other) for other in self.extras}
            nearest = min(scales, key=lambda other: abs(math.log(scales[other])))
            extra = self.extras[nearest] * min(scales[nearest] ** (1 - HOPE), scales[nearest] ** (1 + HOPE))
        else:
            extra = self.pass_cost * shape.drafts
        return 1 + max(extra, LEAST_PER_DRAFT * shape.drafts)

    def record_plain(self, seconds: float) -> None:
        self.plain_seconds = _blend(self.plain_seconds, seconds) if self.plain_seconds else seconds

    def record_drafted(self, shape: Shape, seconds: float) -> float:
        """Returns the seconds, without what an outlier adds."""
        ratio, expected = seconds / self.plain_seconds, self.ratio(shape)
        if shape in self.extras:
            ratio = min(ratio, OUTLIER * expected)
            self.extras[shape] = _blend(expected, ratio) - 1
        elif ratio <= OUTLIER * expected or shape in self._doubted:
            self.extras[shape] = ratio - 1
        else:
            self._doubted.add(shape)
        return ratio * self.plain_seconds


class StepCosts:
    def __init__(self, relative_size: float) -> None:
        self._relative_size = relative_size
        self._loads: dict[int, LoadCosts] = {}
        self._prompt_token_seconds = 0.0

    def at(self, requests: int) -> LoadCosts:
        load = round(3 * math.log2(requests))
        if load not in self._loads:
            self._loads[load] = LoadCosts(self._relative_size / 2)
        return self._loads[load]

    def record_prompts(self, tokens: int, seconds: float) -> None:
        """Short prompts overstate the time for a token, so they can hardly raise it."""
        each, known = seconds / tokens, self._prompt_token_seconds
        self._prompt_token_seconds = _blend(known, each, min(1, tokens / 1024)) if 0 < known < each else each

    def catch_up_seconds(self, tokens: int) -> float:
        return tokens * self._prompt_token_seconds * self._relative_size

    def most_seconds(self, tokens: int, drafts: int, plain_seconds: float) -> float:
        """Of a step in which the drafter reads `tokens`, if it were as slow as the model. The rest is an outlier."""
        own = tokens * self._prompt_token_seconds + drafts * plain_seconds
        return OUTLIER * (plain_seconds + own * max(1, self._relative_size))


def _blend(known: float, measured: float, weight: float = SMOOTHING) -> float:
    return known + weight * (min(measured, OUTLIER * known) - known)
