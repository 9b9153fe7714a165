"""Copies of an llguidance parser share its lexer. They take turns at it, and an error in it spoils them all.

A lane is one such parser, with the account of what its rows cost the steps.
"""

import threading
import time
from collections.abc import Callable

from llguidance import LLMatcher

from cypris_proto.grammars import fault_of

# In processor time, which a busy machine does not add to. Masks pay off what others took beyond their share.
SECONDS_PER_MASK = 0.01
MOST_DEBT = 0.5

MOST_LANES = 4
SPARE_LANES_SECONDS = 0.02  # What a grammar's first request may wait for the lanes after the first.


class Lane:
    """One thread at a time uses it."""

    def __init__(self, build: Callable[[], LLMatcher]) -> None:
        self._build, self._debt = build, 0.0
        self.parser: LLMatcher | None = None
        self._compile()

    def affords(self, seconds: float) -> bool:
        """Charges a mask."""
        self._debt = min(max(self._debt + seconds - SECONDS_PER_MASK, 0), MOST_DEBT)
        return self._debt < MOST_DEBT or seconds <= SECONDS_PER_MASK

    def spoil(self) -> None:
        """The step waits for the next parser only if the account covers it. Otherwise there is none for a while."""
        self.parser = None
        if self._debt + self.compiling_seconds < MOST_DEBT:
            self._debt += self.compiling_seconds
            self._compile()
        else:
            threading.Thread(target=self._compile, daemon=True).start()

    def _compile(self) -> None:
        began = time.thread_time()
        parser = self._build()
        self.fault, self.compiling_seconds = fault_of(parser), time.thread_time() - began
        self.parser = parser


def make_lanes(build: Callable[[], LLMatcher], threads: int) -> list[Lane]:
    """Several if they are cheap, so that the rows of one grammar can use several threads."""
    lanes = [Lane(build)]
    while len(lanes) < min(threads, MOST_LANES) and len(lanes) * lanes[0].compiling_seconds < SPARE_LANES_SECONDS:
        lanes.append(Lane(build))
    return lanes
