"""A short way to write JSON schemas, for what has no struct."""

from typing import Any

from cypris.bodies.decoding import Json

_TYPES: dict[Any, str] = {str: "string", int: "integer", float: "number", bool: "boolean", dict: "object", None: "null"}


class Schema(dict[str, Any]):
    """One that is written out already."""


def schema_of(shape: Any) -> Json:
    """A shape is a type, a constant text, a [shape] of items, a tuple of alternatives, or a dict of members.

    A member whose name ends in ? may be left out.
    """
    match shape:
        case Schema():
            return shape
        case str():
            return {"const": shape}
        case tuple() if all(isinstance(one, str) for one in shape):
            return {"type": "string", "enum": list(shape)}
        case tuple():
            return {"anyOf": list(map(schema_of, shape))}
        case list([item]):
            return {"type": "array", "items": schema_of(item)}
        case dict():
            members = {name.removesuffix("?"): schema_of(member) for name, member in shape.items()}
            return {"type": "object", "properties": members, "required": [name for name in members if name in shape]}
    return {"type": _TYPES[shape]}


def named(name: str) -> Schema:
    return Schema({"$ref": f"#/components/schemas/{name}"})
