"""Runs the lines for a model that pools, with a bounded number under way."""

import asyncio
from collections.abc import Callable, Iterable
from typing import NamedTuple

from cypris.embeddings.dialects import Order
from cypris.errors import ApiError, EngineDownError
from cypris.http.replies import Json
from cypris.offline.progress import Progress

MOST_PROMPTS = 1024
MOST_BYTES = 2**22


class PooledLine(NamedTuple):
    order: Order
    size: int  # In bytes.
    finish: Callable[[Json], None]
    fail: Callable[[ApiError], None]  # For its own error. The engine's end is everyone's, and is raised.


async def feed_pooled(lines: Iterable[PooledLine | None], progress: Progress) -> None:
    """None is a line that has failed already. An exception, or cancelling this, frees all that are under way."""
    running: dict[asyncio.Task[None], PooledLine] = {}
    ended: asyncio.Queue[asyncio.Task[None]] = asyncio.Queue()
    prompts = size = 0
    try:
        for line in lines:
            await asyncio.sleep(0)
            if line is None:
                progress.done += 1
                continue
            running[task := asyncio.create_task(_run(line, progress))] = line
            task.add_done_callback(ended.put_nowait)
            prompts, size = prompts + len(line.order.run.vectors), size + line.size
            while not ended.empty() or (len(running) > 1 and (prompts >= MOST_PROMPTS or size >= MOST_BYTES)):
                (task := await ended.get()).result()
                done = running.pop(task)
                prompts, size = prompts - len(done.order.run.vectors), size - done.size
        await asyncio.gather(*running)
    finally:
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)


async def _run(line: PooledLine, progress: Progress) -> None:
    try:
        await line.order.run.run()
    except EngineDownError:
        raise
    except ApiError as error:
        line.fail(error)
    else:
        line.finish(await line.order.word(lambda reply: reply))
    progress.done += 1
