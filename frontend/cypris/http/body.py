"""Reads a JSON request body into a typed struct. Every error names its field."""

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

Body = TypeVar("Body", bound=msgspec.Struct)

MOST_BODY_BYTES = 16 * 2**20
MOST_BODY_BYTES_WITH_IMAGES = 64 * 2**20  # A chat sends all its photos again in each turn.
IGNORED_HEADER = "x-cypris-ignored-fields"


def body_limit(sees_images: bool) -> int:
    return MOST_BODY_BYTES_WITH_IMAGES if sees_images else MOST_BODY_BYTES


async def read_body(request: Request, most: int = MOST_BODY_BYTES) -> bytes:
    raw = bytearray()
    try:
        async for chunk in request.stream():
            raw += chunk
            if len(raw) > most:
                raise ApiError(413, f"the body is larger than the limit of {most} bytes")
    except ClientDisconnect:
        raise BadRequestError(None, "the body was cut short") from None
    return bytes(raw).removeprefix(codecs.BOM_UTF8)


def decode_fields(raw: bytes) -> dict[str, Any]:
    """The body's top-level fields. A null is the same as leaving the field out, and 2.0 the same as 2."""
    try:
        fields = msgspec.json.decode(raw, type=dict[str, Any])
    except RecursionError:
        raise BadRequestError(None, "the body is nested too deeply") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        if field := _unreadable_field(raw):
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
