"""Reads a request's body, within limits on its size and its pace, and tells which of its fields were ignored."""

import asyncio
import codecs
from collections.abc import Iterable
from urllib.parse import quote

from fastapi import Request
from starlette.requests import ClientDisconnect

from cypris.errors import ApiError, BadRequestError
from cypris.http.room import LEAST_SHARE, SHARE

MOST_BODY_BYTES = 16 * 2**20
MOST_BODY_BYTES_WITH_IMAGES = 64 * 2**20  # A chat sends all its photos again in each turn.
BODY_SECONDS = 30.0  # How far a body may fall behind the least rate.
LEAST_BYTES_PER_SECOND = 2**14
IGNORED_HEADER = "x-cypris-ignored-fields"


def body_limit(sees_images: bool) -> int:
    return MOST_BODY_BYTES_WITH_IMAGES if sees_images else MOST_BODY_BYTES


async def read_body(request: Request, most: int = MOST_BODY_BYTES) -> bytes:
    """A request that the gate takes without a share of the room may have only a small body."""
    share, raw = request.scope.get(SHARE), bytearray()
    most, now = most if share else LEAST_SHARE, asyncio.get_running_loop().time
    if (announced := request.headers.get("content-length", "")).isdecimal():
        _check_size(float(announced), most)  # `int` refuses thousands of leading zeros.
    try:
        async with asyncio.timeout_at(deadline := now() + BODY_SECONDS) as timeout:
            async for chunk in request.stream():
                raw += chunk
                _check_size(len(raw), most)
                if share:
                    share.grow(len(raw))
                deadline = min(deadline + len(chunk) / LEAST_BYTES_PER_SECOND, now() + BODY_SECONDS)
                timeout.reschedule(deadline)
    except ClientDisconnect:
        raise BadRequestError(None, "the body was cut short") from None
    except TimeoutError:
        problem = f"the body fell {BODY_SECONDS:g} s behind the least rate of {LEAST_BYTES_PER_SECOND} bytes a second"
        raise ApiError(408, problem) from None
    return bytes(raw).removeprefix(codecs.BOM_UTF8)


def ignored_fields_header(names: Iterable[str]) -> dict[str, str]:
    """Names are the client's text, so they are escaped and bounded."""
    listed = ", ".join(quote(name[:64], safe="") for name in list(names)[:32])
    return {IGNORED_HEADER: listed[:2048]} if listed else {}


def _check_size(size: float, most: int) -> None:
    if size > most:
        raise ApiError(413, f"the body is larger than the limit of {most} bytes")
