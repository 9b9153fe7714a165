"""Of the sequences that were sampled for a prompt, the likeliest become its choices."""

from cypris.generation.choice import Choice, Delta


class BestOf:
    def __init__(self, choices: list[Choice], candidates: list[Choice]) -> None:
        self._choices = choices
        self._deltas: dict[Choice, list[Delta]] = {candidate: [] for candidate in candidates}
        self._unfinished = len(candidates)

    def take(self, delta: Delta, chosen: list[Delta]) -> None:
        """Holds a candidate's delta back. After the last, the winners' are added to `chosen`."""
        self._deltas[delta.choice].append(delta)
        self._unfinished -= delta.finish is not None
        if not self._unfinished:
            ranked = sorted(self._deltas, key=self._logprob, reverse=True)
            for choice, winner in zip(self._choices, ranked, strict=False):
                choice.adopt(winner, self._deltas[winner], chosen)

    def _logprob(self, candidate: Choice) -> float:
        return sum(delta.score.logprob for delta in self._deltas[candidate] if delta.score)
