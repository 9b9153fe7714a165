"""Reads a JSON request body into a typed struct. Every error names its field."""

import asyncio
import codecs
import contextlib
import json
import re
from collections.abc import Iterable
from typing import Any, TypeVar
from urllib.parse import quote

import msgspec
from fastapi import Request
from starlette.requests import ClientDisconnect

from cypris.errors import ApiError, BadRequestError
from cypris.http.room import LEAST_SHARE, SHARE
from cypris.http.shape import check_shape

Body = TypeVar("Body", bound=msgspec.Struct)

MOST_BODY_BYTES = 16 * 2**20
MOST_BODY_BYTES_WITH_IMAGES = 64 * 2**20  # A chat sends all its photos again in each turn.
BODY_SECONDS = 30.0  # How far a body may fall behind the least rate.
LEAST_BYTES_PER_SECOND = 2**14
MOST_SEARCHED_BYTES = 2**20  # For the field that made a body unreadable.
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


def decode_fields(raw: bytes) -> dict[str, Any]:
    """The body's top-level fields. A null is the same as leaving the field out, and 2.0 the same as 2."""
    check_shape(raw)
    try:
        fields = msgspec.json.decode(raw, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError) as error:
        if len(raw) <= MOST_SEARCHED_BYTES and (field := _unreadable_field(raw)):
            raise BadRequestError(field, "it holds invalid Unicode, or a number that is not finite") from None
        raise BadRequestError(None, f"the body is not a JSON object in UTF-8: {error}") from None
    return {name: _whole(value) for name, value in fields.items() if value is not None}


def parse(fields: dict[str, Any], kind: type[Body]) -> Body:
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        problem, _, path = str(error).partition(" - at `$.")
        if missing := re.fullmatch(r"Object missing required field `(\w+)`", problem):
            raise BadRequestError(".".join(filter(None, [path.rstrip("`"), missing[1]])), "it is required") from None
        raise BadRequestError(path.rstrip("`") or None, problem[:1].lower() + problem[1:200]) from None


def ignored_fields_header(names: Iterable[str]) -> dict[str, str]:
    """Names are the client's text, so they are escaped and bounded."""
    listed = ", ".join(quote(name[:64], safe="") for name in list(names)[:32])
    return {IGNORED_HEADER: listed[:2048]} if listed else {}


def _check_size(size: float, most: int) -> None:
    if size > most:
        raise ApiError(413, f"the body is larger than the limit of {most} bytes")


def _unreadable_field(raw: bytes) -> str | None:
    """Python's own parser is lenient enough to show which value the strict one refused."""
    with contextlib.suppress(ValueError, AttributeError, RecursionError):
        for name, value in json.loads(raw.decode(errors="surrogateescape")).items():
            try:
                json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
            except ValueError:
                return quote(name[:64])
    return None


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value
