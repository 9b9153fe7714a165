"""Lets work on a shared pool of threads step aside, where it would wait long and keep other requests from theirs."""

import threading
from collections.abc import Callable
from typing import TypeVar

Result = TypeVar("Result")

_PLACES = threading.Semaphore(2)  # For threads that wait where they are. A pool has at least five.
_thread = threading.local()


class Postponed(BaseException):
    """Call `job` elsewhere, and then do all the work again. Like a cancellation, it is no error."""

    def __init__(self, job: Callable[[], object]) -> None:
        self.job = job


def share_this_thread() -> None:
    """Whoever gives it work must catch `Postponed`."""
    _thread.is_shared = True


def wait_or_postpone(job: Callable[[], Result]) -> Result:
    """The job must keep its result, so that the work does not come here a second time."""
    if not hasattr(_thread, "is_shared"):
        return job()
    if not _PLACES.acquire(blocking=False):
        raise Postponed(job)
    try:
        return job()
    finally:
        _PLACES.release()
