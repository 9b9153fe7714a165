"""Guesses which name a misspelt one stands for."""

import difflib
from collections.abc import Iterable


def did_you_mean(name: str, known: Iterable[str], likeness: float = 0.6) -> str:
    """The end of a sentence about `name`, or nothing if no known name is like it."""
    bare = {each.lstrip("-"): each for each in known}
    guesses = difflib.get_close_matches(name[:100].lstrip("-").lower(), bare, n=1, cutoff=likeness)
    return f": did you mean {bare[guesses[0]]!r}?" if guesses else ""
