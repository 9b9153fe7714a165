"""The schemas of request bodies: those of their structs, with what the routes read by hand."""

from collections.abc import Collection
from typing import Any

from msgspec import Struct
from msgspec.json import schema_components

from cypris.anthropic.schema import Message
from cypris.bodies.decoding import Json
from cypris.http.openapi.shapes import Schema, schema_of
from cypris.kobold.requests import KNOWN
from cypris.kobold.schema import SPELLINGS, GenerateBody, ImagesBody
from cypris.openai.schema import ChatBody, TokenizeBody
from cypris.responses.schema import ResponsesBody
from cypris.translation.body import SHARED_FIELDS, TranslatedBody

_TEXT = {"type": "text", "text": str}
_IMAGE = {"type": "image_url", "image_url": {"url": str, "detail?": ("auto", "low", "high", "original")}}
_FUNCTION = {"name": str, "description?": str, "parameters?": dict, "strict?": bool}
_TURN = {
    "role": Schema(type="string", examples=["user", "system", "developer", "assistant", "tool"]),
    "content?": (str, [(_TEXT, _IMAGE, dict)], None),
    "reasoning_content?": (str, None),
    "tool_calls?": [{"id?": str, "type?": "function", "function": {"name": str, "arguments?": str}}],
    "tool_call_id?": str,
}
_CHAT = {"messages": _TURN, "tools": ({"type": "function", "function": _FUNCTION}, dict), "functions": _FUNCTION}
_BLOCK = (
    _TEXT,
    {"type": "image", "source": dict},
    {"type": "thinking", "thinking": str, "signature?": str},
    {"type": "tool_use", "id": str, "name": str, "input": dict},
    {"type": "tool_result", "tool_use_id": str, "content?": (str, [dict])},
    dict,
)
_ITEM = (
    {"type?": "message", "role": ("user", "system", "developer", "assistant"), "content": (str, [dict])},
    {"type": "function_call", "call_id": str, "name": str, "arguments": str},
    {"type": "function_call_output", "call_id": str, "output": (str, [dict])},
    dict,
)
# Lists that a struct takes any objects in: the usual shapes of their items. A closing `dict` stands for the rarer.
_ITEMS: dict[type[Struct], dict[str, Any]] = {
    ChatBody: _CHAT,
    TokenizeBody: _CHAT,
    Message: {"content": _BLOCK},
    ResponsesBody: {"input": _ITEM, "tools": ({"type": "function", **_FUNCTION}, dict)},
}


def body_schemas(kinds: Collection[type[Struct]]) -> dict[str, Json]:
    """By the structs' names, with all that they refer to."""
    _, schemas = schema_components([*kinds, ImagesBody], ref_template="#/components/schemas/{name}")
    for schema in schemas.values():
        schema.pop("description", None)  # A docstring, which speaks of the code.
    fields = {name: schema["properties"] for name, schema in schemas.items()}
    for kind, shapes in _ITEMS.items():
        for name, shape in shapes.items():
            _set_items(fields[kind.__name__][name], schema_of(shape))
    shared = {name: field for name, field in fields[ChatBody.__name__].items() if name in SHARED_FIELDS}
    for kind in kinds:
        if issubclass(kind, TranslatedBody):
            _add_shared(schemas[kind.__name__], shared)
    _respell_kobolds(schemas[GenerateBody.__name__], schemas.pop(ImagesBody.__name__))
    return schemas


def _set_items(field: Json, items: Json) -> None:
    for option in field.get("anyOf", [field]):
        if option.get("type") == "array":
            option["items"] = items


def _add_shared(schema: Json, shared: Json) -> None:
    del schema["properties"]["shared"]
    schema["required"].remove("shared")
    schema["properties"] |= {name: field for name, field in shared.items() if name not in schema["properties"]}


def _respell_kobolds(schema: Json, images: Json) -> None:
    own = {name: field for name, field in schema["properties"].items() if name in KNOWN or name == "model"}
    respelled = {
        theirs: own[ours] | {"description": f"Kobold's name for {ours}."} for theirs, ours in SPELLINGS.items()
    }
    schema["properties"] = own | respelled | {"images": images["properties"]["images"]}
