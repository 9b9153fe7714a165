"""The schema that a tool's arguments are held to. Only a strict tool can be refused for its own."""

from collections.abc import Callable
from typing import Any

from cypris.calls.xml_values import Schema

_KINDS = ("string", "integer", "number", "boolean", "null", "array", "object")
_JOINS = {"$ref", "allOf", "anyOf", "oneOf", "patternProperties", "minProperties"}


def closed(schema: Schema) -> Schema:
    """An object, without members that the schema only fails to forbid: a small model would invent them for ever."""
    named, required = schema.get("properties", {}), schema.get("required", [])
    lists_all = isinstance(named, dict) and isinstance(required, list) and all(str(key) in named for key in required)
    shut = {"additionalProperties": False} if lists_all and _JOINS.isdisjoint(schema) else {}
    return shut | schema | {"type": "object"}


def outline(schema: Any) -> Schema:
    """Only its types, members and choices of text, which every grammar can hold."""
    if not isinstance(schema, dict) or (kind := schema.get("type")) not in _KINDS:
        return {}
    if kind == "array":
        return {"type": kind, "items": outline(schema.get("items"))}
    if kind == "object" and isinstance(named := schema.get("properties"), dict):
        required = set(map(str, given)) if isinstance(given := schema.get("required"), list) else set()
        return {
            "type": kind,
            "properties": {name: outline(one) for name, one in named.items()},
            "required": [name for name in named if name in required],
            "additionalProperties": False,
        }
    listed = schema.get("enum")
    if kind == "string" and listed and isinstance(listed, list) and all(isinstance(one, str) for one in listed):
        return {"type": kind, "enum": listed}
    return {"type": kind}


# For tools that are not strict. The first with which the whole grammar compiles is used.
READINGS: tuple[Callable[[Schema], Schema], ...] = (
    closed,
    lambda schema: outline(schema | {"type": "object"}),
    lambda _: {"type": "object"},
)
