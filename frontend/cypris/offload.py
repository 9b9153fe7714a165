"""Keeps one request's reading and wording from holding up the event loop, and so every other stream."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from cypris.postponing import Postponed, share_this_thread
from cypris.sandbox import MOST_PROCESSES

Result = TypeVar("Result")

INLINE_BYTES = 2**14  # A few milliseconds of tokenizing.
BULK_BYTES = 2**19

_SMALL = ThreadPoolExecutor(initializer=share_this_thread)
# Bulk work takes its turn on one thread: tokenizing needs 150 times a text's size, and small work must not queue.
_BULK = ThreadPoolExecutor(1, initializer=share_this_thread)
_POSTPONED = ThreadPoolExecutor(MOST_PROCESSES)


async def offload(size: int, work: Callable[[], Result], *, is_slow: bool = False) -> Result:
    """`size` is roughly the bytes of JSON that the work reads or writes. If it `is_slow`, they do not bound it."""
    if size <= INLINE_BYTES and not is_slow:
        return work()
    run = asyncio.get_running_loop().run_in_executor
    while True:
        try:
            return await run(_BULK if size > BULK_BYTES else _SMALL, work)
        except Postponed as postponed:
            job = postponed.job
        await run(_POSTPONED, job)
