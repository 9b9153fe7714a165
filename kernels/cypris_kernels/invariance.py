"""Whether a token's result must be the same, bit for bit, whatever else its step holds.

Floating-point sums depend on their order, and the fastest order depends on the number of tokens. So in this mode each
sum has one order. Like the card, it holds for the whole process, and is settled before any kernel is planned.
"""

_required = False


def require(invariant: bool) -> None:
    global _required
    _required = invariant


def required() -> bool:
    return _required
