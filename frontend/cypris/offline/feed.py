"""Keeps the engine supplied from any number of jobs, with a bounded number under way."""

import asyncio
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from cypris.bodies.decoding import Json
from cypris.embeddings.dialects import Order
from cypris.engine_client import EngineClient
from cypris.errors import ApiError, EngineDownError
from cypris.generation import Delta, Generation
from cypris.images.deferring import NeedsImages
from cypris.offline.progress import Progress
from cypris.openai.requests import after_chat_images
from cypris.openai.schema import ChatBody
from cypris.served_model import ServedModel

SEQUENCES_PER_ROW = 2  # One runs, and one waits to take its place.
MOST_PROMPT_TOKENS = 2**23
MOST_LATE = 16  # Jobs that wait for their images, whose files they hold meanwhile.


@dataclass(frozen=True)
class Job:
    generation: Generation
    finish: Callable[[list[Delta]], None]
    fail: Callable[[ApiError], None]  # For its own error. The engine's end is everyone's, and is raised.

    @property
    def size(self) -> tuple[int, int]:
        """Its sequences and its prompts' tokens."""
        return self.generation.request.sequences, self.generation.prompt_tokens

    async def run(self, progress: Progress) -> None:
        deltas: list[Delta] = []
        try:
            self.generation.start()
            async for batch in self.generation:
                deltas += batch
                progress.tokens += len(batch)
            self.finish(deltas)
        finally:
            self.generation.cancel()


@dataclass(frozen=True)
class LateJob:
    """One that can be made only once its images are read.

    These are made in no fixed order, so for a run to be repeatable, the seed is drawn beforehand.
    """

    engine: EngineClient
    deferred: NeedsImages[Job]
    sequences: int
    fail: Callable[[ApiError], None]

    @property
    def size(self) -> tuple[int, int]:
        return self.sequences, 0  # The bytes of images bound these more closely than tokens would.

    async def make(self) -> Job:
        try:
            return await self.engine.images(self.deferred.model).load(self.deferred, asyncio.to_thread)
        except ApiError:
            raise
        except Exception as error:  # Of any kind, or every later run of a batch would end here too.
            raise ApiError(500, repr(error)) from error


@dataclass(frozen=True)
class PoolingJob:
    order: Order
    characters: int  # Its texts are not yet tokenized, so these stand in for their tokens.
    finish: Callable[[Json], None]
    fail: Callable[[ApiError], None]

    @property
    def size(self) -> tuple[int, int]:
        return len(self.order.run.vectors), self.characters

    async def run(self, progress: Progress) -> None:
        await self.order.run.run()
        self.finish(await self.order.word(lambda reply: reply))


AnyJob = Job | LateJob | PoolingJob


def chat_job(
    engine: EngineClient, model: ServedModel, body: ChatBody, make: Callable[[], Job], fail: Callable[[ApiError], None]
) -> Job | LateJob:
    if not isinstance(outcome := after_chat_images(body, model, make), NeedsImages):
        return outcome
    body.seed = model.seed_for(body.own_seed)
    return LateJob(engine, outcome, body.width, fail)


async def feed(jobs: Iterable[AnyJob | None], rows: int, progress: Progress) -> None:
    """Jobs are taken as there is room; None is one that could not be made.

    An exception, or cancelling this, frees all that are under way.
    """
    running: dict[asyncio.Task[None], tuple[int, int]] = {}  # With their sizes.
    ended: asyncio.Queue[asyncio.Task[None]] = asyncio.Queue()
    sequences, tokens, late = 0, 0, asyncio.Semaphore(MOST_LATE)
    try:
        for job in jobs:
            await asyncio.sleep(0)  # Making jobs must not hold up those that run.
            if job is None:
                progress.done += 1
                continue
            if isinstance(job, LateJob):
                await late.acquire()
            task = asyncio.create_task(_run(job, late, progress))
            running[task] = size = job.size
            task.add_done_callback(ended.put_nowait)
            sequences, tokens = sequences + size[0], tokens + size[1]
            while not ended.empty() or sequences >= SEQUENCES_PER_ROW * rows or tokens >= MOST_PROMPT_TOKENS:
                (task := await ended.get()).result()
                size = running.pop(task)
                sequences, tokens = sequences - size[0], tokens - size[1]
        for _ in range(len(running)):
            (await ended.get()).result()
    finally:
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)


async def _run(job: AnyJob, late: asyncio.Semaphore, progress: Progress) -> None:
    """A late job comes with a place in `late`."""
    try:
        if isinstance(job, LateJob):
            try:
                job = await job.make()
            finally:
                late.release()
        await job.run(progress)
    except EngineDownError:
        raise
    except ApiError as error:
        job.fail(error)
    progress.done += 1
