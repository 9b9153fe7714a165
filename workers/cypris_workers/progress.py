"""Progress bars for the phases of start-up."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import Progress

log = logging.getLogger(__name__)


@contextlib.contextmanager
def progress_bar(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields a function that advances the bar. A terminal shows the bar; every log gets the phase's time."""
    started, console = time.monotonic(), Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task(title, total=total)
        yield lambda amount: progress.advance(task, amount)
    log.info("%s took %.1f s.", title, time.monotonic() - started)
