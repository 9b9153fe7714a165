"""Takes a request's body to its answer, off the event loop where either step is slow."""

from collections.abc import Callable
from typing import TypeVar

from fastapi import Request

from cypris.engine_client import EngineClient
from cypris.generation.fields import ModelBody
from cypris.http.body import read_body
from cypris.http.offload import INLINE_BYTES, Result, offload

Body = TypeVar("Body", bound=ModelBody)


async def answer_body(
    engine: EngineClient,
    request: Request,
    read: Callable[[bytes], tuple[Body, list[str]]],
    answer: Callable[[Body, list[str]], Result],
) -> Result:
    """`read` gives the body and the names of the fields that it ignores. Both functions may run on a thread."""
    raw = await read_body(request)
    if len(raw) > INLINE_BYTES:
        return await offload(len(raw), lambda: answer(*read(raw)))
    body, ignored = read(raw)
    is_slow = body.is_slow() or engine.require_catalog().is_slow(body.model)
    return await offload(INLINE_BYTES + is_slow, lambda: answer(body, ignored))
