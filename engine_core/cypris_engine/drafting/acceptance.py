"""How likely a request's next draft is to be accepted, from what became of its last ones."""

from dataclasses import dataclass

FIRST_GUESS = 0.6
OWN_MEMORY, POOLED_MEMORY = 0.7, 0.98  # What is left of the evidence after each verification.


@dataclass
class Evidence:
    """Drafts after a rejected one were never tried."""

    hits: float = 0
    trials: float = 0

    def add(self, drafts: int, accepted: int, memory: float) -> None:
        self.hits = memory * self.hits + accepted
        self.trials = memory * self.trials + min(accepted + 1, drafts)

    def chance(self, prior: float) -> float:
        return (self.hits + prior) / (self.trials + 1)


class Acceptance:
    """A request starts from the record of all others."""

    def __init__(self) -> None:
        self._pooled = Evidence()

    def chances(self, records: list[Evidence]) -> list[float]:
        prior = self._pooled.chance(FIRST_GUESS)
        return [own.chance(prior) for own in records]

    def record(self, own: Evidence, drafts: int, accepted: int) -> None:
        own.add(drafts, accepted, OWN_MEMORY)
        self._pooled.add(drafts, accepted, POOLED_MEMORY)
