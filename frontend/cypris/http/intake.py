"""Takes a request's body to its answer, off the event loop where either step is slow."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

from fastapi import Request, Response

from cypris.bodies.fields import ModelBody
from cypris.engine_client import EngineClient
from cypris.errors import BadRequestError
from cypris.http.body import body_limit, read_body
from cypris.http.replies import until_disconnect
from cypris.http.room import SHARE
from cypris.images.deferring import NeedsImages
from cypris.offload import INLINE_BYTES, offload

Body = TypeVar("Body", bound=ModelBody)
Answer = Response | NeedsImages[Response]


def body_endpoint(
    engine: EngineClient,
    read: Callable[[bytes], tuple[Body, list[str]]],
    answer: Callable[[Body, list[str]], Answer],
) -> Callable[[Request], Awaitable[Response]]:
    """`read` gives the body and the names of the fields that it ignores. Both functions may run on a thread.

    It is for a plain route, which skips FastAPI's own parsing: a first token would wait for that.
    """

    async def endpoint(request: Request) -> Response:
        raw = await read_body(request, body_limit(engine.sees_images))
        if len(raw) > INLINE_BYTES:
            return await respond(engine, request, len(raw), lambda: answer(*read(raw)))
        body, ignored = read(raw)
        is_slow = body.is_slow() or engine.require_catalog().is_slow(body.model)
        return await respond(engine, request, len(raw), partial(answer, body, ignored), is_slow=is_slow)

    return endpoint


async def respond(
    engine: EngineClient, request: Request, size: int, work: Callable[[], Answer], *, is_slow: bool = False
) -> Response:
    """Like `offload`, for work that may stop to wait for images. If the client leaves, they are given up."""
    request.scope[SHARE].grow(size)  # With a stored conversation, it is more than the body's.
    run = partial(offload, size, is_slow=is_slow)
    if not isinstance(outcome := await run(work), NeedsImages):
        return outcome
    loading = asyncio.create_task(engine.images(outcome.model).load(outcome, run))
    leaving = asyncio.create_task(until_disconnect(request.receive))
    try:
        await asyncio.wait([loading, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not loading.done():
            raise BadRequestError(None, "the client left while its images were read")
        return loading.result()
    finally:
        loading.cancel()
        leaving.cancel()
