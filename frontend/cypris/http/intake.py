"""Takes a request's body to its answer, off the event loop where either step is slow."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from fastapi import Request

from cypris.bodies.fields import ModelBody
from cypris.engine_client import EngineClient
from cypris.errors import BadRequestError
from cypris.http.body import body_limit, read_body
from cypris.http.offload import INLINE_BYTES, Result, offload
from cypris.http.replies import until_disconnect
from cypris.http.room import SHARE
from cypris.images.loader import Waiting

Body = TypeVar("Body", bound=ModelBody)


async def answer_body(
    engine: EngineClient,
    request: Request,
    read: Callable[[bytes], tuple[Body, list[str]]],
    answer: Callable[[Body, list[str]], Result | Waiting[Result]],
) -> Result:
    """`read` gives the body and the names of the fields that it ignores. Both functions may run on a thread."""
    raw = await read_body(request, body_limit(engine.sees_images))
    if len(raw) > INLINE_BYTES:
        return await answer_with_images(engine, request, len(raw), lambda: answer(*read(raw)))
    body, ignored = read(raw)
    is_slow = body.is_slow() or engine.require_catalog().is_slow(body.model)
    return await answer_with_images(engine, request, INLINE_BYTES + is_slow, lambda: answer(body, ignored))


async def answer_with_images(
    engine: EngineClient, request: Request, size: int, work: Callable[[], Result | Waiting[Result]]
) -> Result:
    """Like `offload`, for work that may stop to wait for images. If the client leaves, they are given up."""
    request.scope[SHARE].grow(size)  # With a stored conversation, it is more than the body's.
    if not isinstance(outcome := await offload(size, work), Waiting):
        return outcome
    loading = asyncio.create_task(engine.images(outcome.model).load(outcome, partial(offload, size)))
    leaving = asyncio.create_task(until_disconnect(request.receive))
    try:
        await asyncio.wait([loading, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not loading.done():
            raise BadRequestError(None, "the client left while its images were read")
        return loading.result()
    finally:
        loading.cancel()
        leaving.cancel()
