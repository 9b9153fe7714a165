"""Progress bars for the phases of start-up, some of which run side by side."""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import Progress

log = logging.getLogger(__name__)

_CONSOLE = Console(stderr=True)
_BARS = Progress(console=_CONSOLE, transient=True, disable=not _CONSOLE.is_terminal)
_CHANGING = threading.Lock()


def hide_bars() -> None:
    """The bars of several processes would be drawn over one another, and none belongs in a log of JSON."""
    _BARS.disable = True
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"


@contextlib.contextmanager
def progress_bar(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields a function that advances the bar. A terminal shows the bar; every log gets the phase's time."""
    started = time.monotonic()
    with _CHANGING:
        task = _BARS.add_task(title, total=total)
        _show_bars()
    try:
        yield lambda amount: _BARS.advance(task, amount)
        outcome = "took"
    except BaseException:
        outcome = "failed after"
        raise
    finally:
        with _CHANGING:
            _BARS.remove_task(task)
            _BARS.stop()  # Clears the bars, so that the line is not drawn over.
            log.info("%s %s %.1f s.", title, outcome, time.monotonic() - started)
            if _BARS.tasks:
                _show_bars()


def _show_bars() -> None:
    _BARS.start()
    _CONSOLE.show_cursor()  # rich hides it, and a process that is stopped meanwhile would leave it hidden.
