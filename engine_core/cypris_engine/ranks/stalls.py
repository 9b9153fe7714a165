"""When ranks count as stalled, and which of them is the cause."""

import math
import time
from dataclasses import dataclass

from cypris_proto.worker_messages import Vitals, Whereabouts

LOOKS = 10
WORRYING_LOOKS = 2
COMPUTING_SHARE = 0.25  # What a look counts for while a lone rank on a CPU computes: a long step, or an endless loop.


class Patience:
    """Runs out after so many seconds without a renewal. It counts looks, so a pause of the whole machine is one."""

    def __init__(self, seconds: float) -> None:
        self._interval = seconds / LOOKS
        self._next_look, self._looks = math.inf, 0.0

    @property
    def wears_thin(self) -> bool:
        return self._looks >= WORRYING_LOOKS

    def renew(self) -> None:
        self._next_look, self._looks = time.monotonic() + self._interval, 0

    def excuse_the_last_look(self) -> None:
        self._looks = max(0.0, self._looks - 1 + COMPUTING_SHARE)

    def seconds_to_look(self) -> float:
        return max(0.0, self._next_look - time.monotonic())

    def look(self) -> bool:
        """Whether any is left."""
        self._next_look, self._looks = time.monotonic() + self._interval, self._looks + 1
        return self._looks < LOOKS


@dataclass
class RankState:
    name: str
    unanswered: int = 1  # Its launch is the first order.
    vitals: Vitals | None = None
    whereabouts: Whereabouts | None = None

    @property
    def stopped(self) -> bool:
        return bool(self.vitals and self.vitals.stopped)

    def suspicion(self) -> tuple[bool, bool, bool, int]:
        """Those who wait for a stalled rank do so in an exchange or on their card, and are never behind it."""
        in_own_code = not (self.whereabouts and self.whereabouts.waiting)
        return self.stopped, self.unanswered > 0 and in_own_code, not self.whereabouts, self.unanswered

    def condition(self) -> str:
        if self.stopped:
            return "its process is stopped, by SIGSTOP or a debugger"
        if not self.whereabouts:
            return "its process does not respond"
        if self.whereabouts.waiting:
            return f"it waits for its device or the network, in {self.whereabouts.place}"
        return f"it is stuck in {self.whereabouts.place}"


def blame(ranks: list[RankState], doing: str, seconds: float) -> str:
    worst = max(rank.suspicion() for rank in ranks)
    names: dict[str, list[str]] = {}
    for rank in ranks:
        if rank.suspicion() == worst:
            names.setdefault(rank.condition(), []).append(rank.name)
    causes = [f"{' and '.join(alike)} stalled {doing}: {condition}" for condition, alike in names.items()]
    return f"{'; '.join(causes)}. Nothing moved for {seconds:g} s (--rank-timeout)"
