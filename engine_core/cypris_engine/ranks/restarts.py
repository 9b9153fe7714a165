"""Whether workers that were lost are started again, or are in a crash loop."""

from typing import NamedTuple

USEFUL_STEPS = 8
QUIET_SECONDS = 60.0  # Workers without traffic prove themselves by living so long.
PARDONS_PER_RESTART = 2
PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 1.0, 8.0


class Life(NamedTuple):
    """What one start of the workers came to."""

    steps: int = 0
    successes: int = 0  # Requests.
    seconds: float = 0.0  # Until they were last known to be well.
    ended_on_trial: bool = False

    @property
    def was_of_use(self) -> bool:
        return self.steps >= USEFUL_STEPS or self.successes > 0 or self.seconds >= QUIET_SECONDS


class Restarts:
    """Losses are in a row while no life between them is of use.

    A loss during a trial is that request's doing, and so were those that made it a suspect. They are pardoned, but
    not without end: workers that every request kills are broken.
    """

    def __init__(self, most: int) -> None:
        self._most = most
        self.in_a_row = self._pardons = 0

    def may_follow(self, life: Life) -> bool:
        """A start that has failed is an empty life."""
        if life.was_of_use:
            self.in_a_row = self._pardons = 0
        if life.ended_on_trial and self._pardons < PARDONS_PER_RESTART * self._most:
            self.in_a_row, self._pardons = 0, self._pardons + 1
            return True
        self.in_a_row += 1
        return self.in_a_row <= self._most

    @property
    def pause_seconds(self) -> float:
        """After a start that has failed."""
        return min(PAUSE_SECONDS * self.in_a_row, LONGEST_PAUSE_SECONDS)

    def verdict(self, cause: str) -> str:
        return f"{cause}. Giving up after {self._most} restart(s) in a row (--max-restarts)" if self._most else cause
