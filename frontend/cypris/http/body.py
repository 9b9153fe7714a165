"""Reads a JSON request body into a typed struct. Every error names its field."""

import codecs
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
IGNORED_HEADER = "x-cypris-ignored-fields"


async def read_fields(request: Request) -> dict[str, Any]:
    """The body's top-level fields. A null is the same as leaving the field out, and 2.0 the same as 2."""
    raw = bytearray()
    try:
        async for chunk in request.stream():
            raw += chunk
            if len(raw) > MOST_BODY_BYTES:
                raise ApiError(413, f"the body is larger than the limit of {MOST_BODY_BYTES} bytes")
        fields = msgspec.json.decode(raw.removeprefix(codecs.BOM_UTF8), type=dict[str, Any])
    except ClientDisconnect:
        raise BadRequestError(None, "the body was cut short") from None
    except RecursionError:
        raise BadRequestError(None, "the body is nested too deeply") from None
    except (msgspec.DecodeError, UnicodeError) as error:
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


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value
