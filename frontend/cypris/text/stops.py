"""Finds stop strings in text that arrives in pieces, holding back whatever might begin one."""

from bisect import bisect_left
from collections.abc import Iterable


class StopMatcher:
    def __init__(self, stops: Iterable[str], *, include: bool) -> None:
        """With `include`, the text keeps the stop string that ends it."""
        self._stops, self._include = sorted(stops), include
        self._first_characters = {stop[0] for stop in self._stops}
        self._held = ""

    def push(self, text: str, *, armed: bool = True) -> tuple[str, str | None]:
        """The text that is now safe to show, and the stop string that it ends at, if any.

        The stop that is completed first wins, so the outcome does not depend on how the text was cut.
        One that is completed by text that is not `armed` does not count.
        """
        seen, text, self._held = len(self._held), self._held + text, ""
        if self._first_characters.isdisjoint(text):
            return text, None
        found = [(text.find(stop, max(0, seen + 1 - len(stop))), stop) for stop in self._stops if stop in text]
        if armed and (matches := [(start + len(stop), start, stop) for start, stop in found if start >= 0]):
            end, start, stop = min(matches)
            return text[: end if self._include else start], stop
        safe = next((start for start in range(len(text)) if self._begins_a_stop(text[start:])), len(text))
        self._held = text[safe:]
        return text[:safe], None

    def flush(self) -> str:
        text, self._held = self._held, ""
        return text

    def _begins_a_stop(self, text: str) -> bool:
        index = bisect_left(self._stops, text)
        return index < len(self._stops) and self._stops[index].startswith(text)
