"""A progress bar on standard error, or a line now and then where nobody watches.

It is redrawn after a carriage return, by the thread that waits: notebooks show that too, it takes over no stream,
and a killed program leaves the terminal as it was.
"""

import contextlib
import math
import sys
import time
from datetime import timedelta
from typing import Self

from rich.console import Console
from rich.progress_bar import ProgressBar
from rich.table import Column, Table

from cypris_proto.logs import log_config

REDRAW_SECONDS = 0.1
LINE_SECONDS = 10.0
SLOW_SECONDS = 1.0


class Progress:
    def __init__(self, total: int, noun: str, *, shown: bool, only_if_slow: bool = False) -> None:
        self.done = self.tokens = 0
        self._total, self._noun, self._shown = total, noun, shown and total > 0 and sys.stderr is not None
        in_notebook = type(sys.stderr).__module__.startswith("ipykernel")
        self._console = Console(stderr=True, force_jupyter=False, force_terminal=in_notebook or None, highlight=False)
        can_redraw = self._console.is_terminal and not self._console.is_dumb_terminal
        self._live = can_redraw and log_config().log_format == "text"
        self._started = self._drawn = time.monotonic()
        self._due = self._started + (SLOW_SECONDS if only_if_slow else 0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._write("\n")

    def draw(self) -> None:
        if time.monotonic() - self._drawn >= (REDRAW_SECONDS if self._live else LINE_SECONDS):
            self._write("" if self._live else "\n")

    def _write(self, end: str) -> None:
        self._drawn = time.monotonic()
        if self._shown and self._drawn >= self._due:
            with contextlib.suppress(OSError, ValueError):  # A closed stream must not cost the results.
                print(
                    ("\r" + self._bar() if self._live else self._figures()) + end, end="", file=sys.stderr, flush=True
                )

    def _figures(self) -> str:
        seconds = max(self._drawn - self._started, 1e-3)
        text = f"{self.done:,}/{self._total:,} {self._noun} in {_clock(seconds)}"
        if self.tokens:
            text += f", {self.tokens / seconds:,.0f} output tokens/s"
        if 0 < self.done < self._total:
            text += f", {_clock(seconds * (self._total / self.done - 1))} left"
        return text

    def _bar(self) -> str:
        row = Table.grid(Column(ratio=1), Column(no_wrap=True), padding=(0, 1), expand=True)
        row.add_row(ProgressBar(self._total, self.done), self._figures())
        with self._console.capture() as capture:
            self._console.print(row, width=min(self._console.width - 1, 100))
        return capture.get().rstrip("\n")


def _clock(seconds: float) -> timedelta:
    return timedelta(seconds=math.ceil(seconds))
