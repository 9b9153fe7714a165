"""Takes a request's images from their sources to the work that needs them, with a bounded amount in memory."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from cypris.errors import BadRequestError
from cypris.images.addresses import AllowedHosts
from cypris.images.deferring import NeedsImages
from cypris.images.holds import Holds, message_of
from cypris.images.pictures import Picture
from cypris.images.processing import Processing
from cypris_proto.images import ImageInterface

Result = TypeVar("Result")

MOST_REQUEST_BYTES = 2**30  # Of one request's processed images.
PROCESSES = min(max(len(os.sched_getaffinity(0)) // 2, 2), 8)
MOST_LOADING = PROCESSES + 2  # Requests.
MOST_FETCHED = 32  # Requests whose remote files are in memory.

_POOL = ThreadPoolExecutor(PROCESSES)


class ImageLoader:
    """For one model. Its first process starts at once, and nothing but an image waits for it."""

    def __init__(self, interface: ImageInterface, allowed: AllowedHosts, release: Callable[[bytes], None]) -> None:
        self.holds = Holds(release)
        self._allowed, self._processing = allowed, Processing(interface, PROCESSES)
        self._turns, self._fetched = asyncio.Semaphore(MOST_LOADING), asyncio.Semaphore(MOST_FETCHED)

    async def load(
        self, deferred: NeedsImages[Result], run: Callable[[Callable[[], Result]], Awaitable[Result]]
    ) -> Result:
        """A generation that the work makes is to start at once, since only then do its images count as held."""
        async with self._fetching([picture for picture in deferred.pictures if picture.is_remote]), self._turns:
            await self.holds.wait_for_room()
            try:
                await self._process(deferred.pictures, deferred.salt)
                return await run(deferred.work)
            finally:
                for picture in deferred.pictures:
                    picture.become(None)

    def close(self, reason: str) -> None:
        self.holds.close(reason)
        self._processing.close()

    @contextlib.asynccontextmanager
    async def _fetching(self, remote: list[Picture]) -> AsyncIterator[None]:
        if not remote:
            yield
            return
        if not self._allowed:
            problem = "remote images are off: send a data URL, or allow its host with --allowed-media-domains"
            raise BadRequestError(remote[0].where, problem)
        fetch_all = await asyncio.to_thread(_import_fetcher)
        async with self._fetched:
            await fetch_all(remote, self._allowed)
            yield

    async def _process(self, pictures: list[Picture], salt: str) -> None:
        process, sizes = partial(self._processing.process, salt=salt), dict[bytes, int]()
        jobs = [_POOL.submit(process, each.source, each.where, is_small=each.is_small) for each in pictures]
        try:
            for picture, job in zip(pictures, jobs, strict=True):
                picture.become(await asyncio.wrap_future(job))
                sizes[picture.processed.image.digest] = len(message_of(picture.processed.image))
                if sum(sizes.values()) > MOST_REQUEST_BYTES:
                    problem = f"with it, the request's processed images exceed the limit of {MOST_REQUEST_BYTES} bytes"
                    raise BadRequestError(picture.where, problem)
        finally:
            for job in jobs:
                job.cancel()


def _import_fetcher() -> Callable[[list[Picture], AllowedHosts], Awaitable[None]]:
    """aiohttp takes a fifth of a second."""
    from cypris.images.fetching import fetch_all

    return fetch_all
