"""Decodes a JSON body into a typed struct. Every error names its field."""

import contextlib
import json
import re
from typing import Any, TypeVar
from urllib.parse import quote

import msgspec

from cypris.bodies.shape import check_shape
from cypris.errors import BadRequestError

Json = dict[str, Any]
Body = TypeVar("Body", bound=msgspec.Struct)

MOST_SEARCHED_BYTES = 2**20  # For the field that made a body unreadable.


def decode_fields(raw: bytes) -> Json:
    """The body's top-level fields. A null is the same as leaving the field out, and 2.0 the same as 2."""
    check_shape(raw)
    try:
        fields = msgspec.json.decode(raw, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError) as error:
        if len(raw) <= MOST_SEARCHED_BYTES and (field := _unreadable_field(raw)):
            raise BadRequestError(field, "it holds invalid Unicode, or a number that is not finite") from None
        raise BadRequestError(None, f"the body is not a JSON object in UTF-8: {error}") from None
    return {name: _whole(value) for name, value in fields.items() if value is not None}


def parse(fields: Json, kind: type[Body]) -> Body:
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        problem, _, path = str(error).partition(" - at `$.")
        if missing := re.fullmatch(r"Object missing required field `(\w+)`", problem):
            raise BadRequestError(".".join(filter(None, [path.rstrip("`"), missing[1]])), "it is required") from None
        raise BadRequestError(path.rstrip("`") or None, problem[:1].lower() + problem[1:200]) from None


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
