"""From a client's JSON schema to a constraint."""

import re
from typing import Any

import msgspec

from cypris.errors import BadRequestError
from cypris.grammar.constraint import Constraint

LONGEST_BLANK = 20
WHITESPACE = rf" |\n[ \t]{{0,{LONGEST_BLANK}}}"  # Between two of JSON's tokens. A model that favours blanks must go on.

_BLANK = r"(?:[ \t\n\r]|\\[tnrs ]|\\x(?:20|0[9aAdD]))"
_WHITESPACE_PATTERN = rf"(?:(?:{_BLANK}|\[{_BLANK}+\])(?:[?*+]|\{{\d\d?(?:,\d\d?)?\}})?|\|){{0,8}}"
_IN_JSON_TERMS = {r"\s": r"[ \t\n\r]", "*": f"{{0,{LONGEST_BLANK}}}", "+": f"{{1,{LONGEST_BLANK}}}"}


def json_schema(schema: Any, field: str, whitespace: str = WHITESPACE) -> Constraint:
    """A JSON value that the schema accepts, with no whitespace around it. An empty pattern allows none inside."""
    if schema is True:
        schema = {}
    if not isinstance(schema, dict):
        raise BadRequestError(field, "it must be a JSON schema, which is an object")
    options: dict[str, Any] = {"whitespace_pattern": whitespace} if whitespace else {"whitespace_flexible": False}
    try:
        # With \u, an additional property could respell a listed name and evade its schema.
        if rb"\u00" not in msgspec.json.encode(schema):  # Nothing else can spell the control characters in it.
            options["json_allowed_escapes"] = 'nrbtf"\\'
        return Constraint("json_schema", msgspec.json.encode(schema | {"x-guidance": options}).decode(), field)
    except RecursionError:
        raise BadRequestError(field, "it is nested too deeply") from None


def read_schema(given: dict[str, Any] | str, field: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(given, type=dict[str, Any]) if isinstance(given, str) else given
    except (msgspec.DecodeError, RecursionError) as error:
        raise BadRequestError(field, f"it must be a JSON schema, as an object or in a string: {error}") from None


def bounded_whitespace(pattern: str, field: str) -> str:
    """A client's pattern, which then matches only so much, and only what JSON takes for whitespace."""
    if not re.fullmatch(_WHITESPACE_PATTERN, pattern):
        raise BadRequestError(field, r"it must be a short pattern of whitespace, without groups, such as [\n\t ]*")
    return re.sub(r"\\s|[*+]", lambda match: _IN_JSON_TERMS[match[0]], pattern)


def forbid_additional_properties(schema: dict[str, Any]) -> None:
    """In each object that lists its properties and says nothing of others."""
    pending: list[Any] = [schema]
    while pending:
        if not isinstance(part := pending.pop(), dict):
            continue
        if "properties" in part or "patternProperties" in part:
            part.setdefault("additionalProperties", False)
        for keyword, value in part.items():
            if keyword in ("properties", "patternProperties", "$defs", "definitions") and isinstance(value, dict):
                pending += value.values()
            elif keyword in ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf"):
                pending += value if isinstance(value, list) else [value]
