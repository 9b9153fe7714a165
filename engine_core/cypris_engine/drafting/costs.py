"""What drafts add to the time of a step, as measured between results."""

import math
from dataclasses import dataclass, field

SMOOTHING = 0.25
OUTLIER = 2  # A step counts as at most this many times what was expected: the machine may have been busy.
LEAST_PER_DRAFT = 0.005  # Of a plain step.
STEPS_BETWEEN_CHECKS = 64
FORGETTING = 0.05
SHARES = 4


@dataclass
class LoadCosts:
    """For steps with about the same number of requests.

    Drafted steps are kept as multiples of a plain one, which change little as contexts grow. What was never measured
    is taken to be as cheap as it could be, so that it is tried.
    """

    pass_cost: float
    plain_seconds: float = 0  # 0 until one was measured.
    _since_plain: int = 0
    _steps: int = 0
    _ratios: dict[tuple[int, int], float] = field(default_factory=dict)  # By drafts, and the share that has them.

    def wants_plain_step(self) -> bool:
        return not self.plain_seconds or self._since_plain >= STEPS_BETWEEN_CHECKS

    def count_step(self, *, plain: bool) -> None:
        """When it is planned."""
        self._since_plain = 0 if plain else self._since_plain + 1
        self._steps += 1
        if self._steps % STEPS_BETWEEN_CHECKS == 0:  # So a length that once seemed dear gets another try.
            for key, ratio in self._ratios.items():
                self._ratios[key] -= FORGETTING * (ratio - self._least(key[0]))

    def ratio(self, drafts: int, share: float) -> float:
        key = drafts, math.ceil(share * SHARES)
        if key in self._ratios:
            return max(self._ratios[key], 1 + LEAST_PER_DRAFT * drafts)
        smaller = (
            ratio + self._least(drafts) - self._least(fewer)
            for (fewer, part), ratio in self._ratios.items()
            if fewer <= drafts and part <= key[1]
        )
        return max([self._least(drafts), *smaller])

    def record_plain(self, seconds: float) -> None:
        self.plain_seconds = _blend(self.plain_seconds, seconds) if self.plain_seconds else seconds

    def record_drafted(self, drafts: int, share: float, seconds: float) -> None:
        key, measured, expected = (
            (drafts, math.ceil(share * SHARES)),
            seconds / self.plain_seconds,
            self.ratio(drafts, share),
        )
        self._ratios[key] = _blend(expected, measured, SMOOTHING if key in self._ratios else 2 * SMOOTHING)

    def _least(self, drafts: int) -> float:
        return 1 + drafts * (LEAST_PER_DRAFT + self.pass_cost)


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
        """Short prompts overstate the time for a token, so they count for little."""
        each, known = seconds / tokens, self._prompt_token_seconds
        self._prompt_token_seconds = (
            _blend(known, each, min(1, tokens / 1024) if each > known else 1) if known else each
        )

    def catch_up_seconds(self, tokens: int) -> float:
        return tokens * self._prompt_token_seconds * self._relative_size


def _blend(known: float, measured: float, weight: float = SMOOTHING) -> float:
    return known + weight * (min(measured, OUTLIER * known) - known)
