"""Which replica gets a request: the one that has most of its prompt, unless that has much more to do than another."""

import random
from collections.abc import Sequence

from cypris.replicas.flight import Flight
from cypris.replicas.marks import Marks
from cypris.replicas.replica import Shift

# How many more requests than the idlest a replica may have, and still get one for what it has cached.
LEAST_SLACK, MOST_SLACK = 4, 32
TOKENS_PER_SLACK = 512
SLACK_PER_LOAD = 0.25


def choose(shifts: Sequence[Shift], flight: Flight, marks: Marks, home: Shift | None) -> Shift:
    """`home` has had the request's siblings, or the earlier parts of its series."""
    drawbacks = {shift: _drawbacks(shift, flight) for shift in shifts}
    fewest = min(drawbacks.values())
    fit = [shift for shift in shifts if drawbacks[shift] == fewest]
    if home in fit and home and home.load < home.welcome.rows:
        return home
    shared = {shift: len(flight.spec.tokens) if shift is home else shift.marks.shared_tokens(marks) for shift in fit}
    random.shuffle(fit)  # Frontends that know the same must not all pick the same.
    idlest = min(fit, key=lambda shift: shift.load)

    def is_worth_it(shift: Shift) -> bool:
        slack = min(LEAST_SLACK + (shared[shift] - shared[idlest]) / TOKENS_PER_SLACK, MOST_SLACK)
        return shift is idlest or shift.load < idlest.load * (1 + SLACK_PER_LOAD) + slack

    return max(filter(is_worth_it, fit), key=lambda shift: (shared[shift], -shift.load))


def _drawbacks(shift: Shift, flight: Flight) -> tuple[bool, ...]:
    """The gravest first."""
    replica, adapter = shift.replica, flight.party.model.adapter
    return (
        not flight.fits(shift.welcome),
        bool(adapter and not shift.serves(adapter)),  # It has it only for a while longer.
        replica.status.stalled,
        replica.status.draining or not replica.is_listed,
        shift.is_full,
    )
