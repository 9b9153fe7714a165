"""Keeps the engine supplied from any number of generations, with a bounded number under way."""

import asyncio
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from cypris.errors import ApiError, EngineDownError
from cypris.generation import Delta, Generation
from cypris.offline.progress import Progress

SEQUENCES_PER_ROW = 2  # One runs, and one waits to take its place.
MOST_PROMPT_TOKENS = 2**23


@dataclass(frozen=True)
class Job:
    generation: Generation
    finish: Callable[[list[Delta]], None]
    fail: Callable[[ApiError], None]  # For its own error. The engine's end is everyone's, and is raised.


async def feed(jobs: Iterable[Job | None], rows: int, progress: Progress) -> None:
    """Jobs are taken as there is room; None is one that could not be made.

    An exception, or cancelling this, frees all that are under way.
    """
    running: dict[asyncio.Task[None], Generation] = {}
    ended: asyncio.Queue[asyncio.Task[None]] = asyncio.Queue()
    sequences = tokens = 0
    try:
        for job in jobs:
            await asyncio.sleep(0)  # Making jobs must not hold up those that run.
            if job is None:
                progress.done += 1
                continue
            running[task := asyncio.create_task(_run(job, progress))] = job.generation
            task.add_done_callback(ended.put_nowait)
            sequences += job.generation.request.sequences
            tokens += job.generation.prompt_tokens
            while not ended.empty() or sequences >= SEQUENCES_PER_ROW * rows or tokens >= MOST_PROMPT_TOKENS:
                (task := await ended.get()).result()
                generation = running.pop(task)
                sequences -= generation.request.sequences
                tokens -= generation.prompt_tokens
        for _ in range(len(running)):
            (await ended.get()).result()
    finally:
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)


async def _run(job: Job, progress: Progress) -> None:
    deltas: list[Delta] = []
    try:
        job.generation.start()
        async for batch in job.generation:
            deltas += batch
            progress.tokens += len(batch)
    except EngineDownError:
        raise
    except ApiError as error:
        job.fail(error)
    else:
        job.finish(deltas)
    finally:
        job.generation.cancel()
    progress.done += 1
