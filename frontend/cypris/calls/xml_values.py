"""Qwen3-Coder writes an argument as text between tags. Only the tool's schema says whether 12 is a number."""

import json
from typing import Any

Schema = dict[str, Any]

OPENER, CLOSER = "<parameter=", "</parameter>"
MOST_BRANCHES = 64
LONGEST_REFERENCE = 1024  # That is followed, which each of many arguments may ask for.
LONGEST_COUNTED = 128  # Counting more characters of bare text runs over a grammar's limits.
PYTHON_WORDS = {"True": True, "False": False, "None": None}  # Older templates write these.
ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema"}

_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}


def property_of(parameters: Schema, name: str) -> Any:
    properties = parameters.get("properties")
    return properties.get(name, {}) if isinstance(properties, dict) else {}


def branches(schema: Any, root: Schema) -> list[Schema]:
    """The schema as alternatives, with references followed and unions taken apart where that changes nothing.

    They are hardly more than the schema has written out, even if it refers to itself.
    """
    found, pending = [], [schema]
    for _ in range(MOST_BRANCHES):
        if not pending:
            break
        one = pending.pop()
        one = {key: value for key, value in one.items() if key not in ANNOTATIONS} if isinstance(one, dict) else {}
        match one:
            case {"$ref": str(path)} if len(one) == 1 and (target := _follow(path, root)):
                pending.append(target)
            case {"anyOf": list(options)} if options and len(one) == 1 and len(pending) < MOST_BRANCHES:
                pending += options
            case {"type": list(kinds)} if 0 < len(kinds) <= len(_TYPES) + 1:  # With null.
                pending += [one | {"type": kind} for kind in kinds]
            case _:
                found.append(one)
    return found + [one if isinstance(one, dict) else {} for one in pending]


def is_text(branch: Schema) -> bool:
    """Whether its values are written bare. All others are JSON, as are strings that only a JSON grammar can check."""
    keys = branch.keys() - {"type"}
    if keys in ({"enum"}, {"const"}):
        return branch.get("type", "string") == "string" and all(isinstance(one, str) for one in choices(branch))
    are_lengths = all(key in ("minLength", "maxLength") and branch[key] in range(LONGEST_COUNTED + 1) for key in keys)
    return branch.get("type") == "string" and are_lengths


def choices(branch: Schema) -> list[Any]:
    listed = [branch["const"]] if "const" in branch else branch.get("enum")
    return listed if isinstance(listed, list) else []


def read_value(text: str, options: list[Schema]) -> Any:
    try:
        value = PYTHON_WORDS[text] if text in PYTHON_WORDS else strict_json(text)
    except ValueError:
        return text
    kinds = {kind for branch in options for kind in _kinds(branch)}
    if isinstance(value, str):
        return text if any(map(is_text, options)) else value
    kind = _TYPES.get(type(value), "null")
    return text if "string" in kinds and kinds.isdisjoint((kind, kind.replace("integer", "number"))) else value


def write_value(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def strict_json(text: str) -> Any:
    """Raises ValueError also for what could not be sent on: infinities, lone surrogates and endless nesting."""
    try:
        json.dumps(value := json.loads(text), allow_nan=False, ensure_ascii=False).encode()
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    return value


def _kinds(branch: Schema) -> list[str]:
    if isinstance(kind := branch.get("type"), str):
        return [kind]
    united = branch.get("oneOf") or branch.get("anyOf") or branch.get("allOf")
    if isinstance(united, list):
        return [one["type"] for one in united if isinstance(one, dict) and isinstance(one.get("type"), str)]
    return [_TYPES.get(type(one), "null") for one in choices(branch)]


def _follow(path: str, root: Any) -> Any:
    if not path.startswith("#/") or len(path) > LONGEST_REFERENCE:
        return None
    for key in path.split("/")[1:]:
        root = root.get(key) if isinstance(root, dict) else None
    return root
