"""The OpenAPI document of the routes that an application has."""

import re
from collections.abc import Container
from typing import Any

from fastapi import FastAPI, routing

from cypris import __version__
from cypris.bodies.decoding import Json
from cypris.http.openapi.bodies import body_schemas
from cypris.http.openapi.operations import ADMIN, GROUPS, Operation
from cypris.http.openapi.replies import REPLIES
from cypris.http.openapi.shapes import named, schema_of

DESCRIPTION = (
    "In a body, a null counts as a field that is left out. Unknown fields are ignored; routes that run the model name "
    "them in the header x-cypris-ignored-fields. A body that fits its schema may still be refused, such as for its "
    "length. Keys are needed if the server has --api-keys."
)
SECURITY = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "header": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}
ERRORS = {
    400: "The request is at fault, and the message says where.",
    401: "The key is missing or wrong.",
    403: "The server has no --admin-key.",
    404: "There is no such model, adapter or response.",
    408: "The body came too slowly.",
    409: "Another change is under way.",
    413: "The body is too large.",
    429: "The queue is full.",
    431: "The headers are too large.",
    500: "The request failed in the server.",
    503: "No engine serves a model, or this frontend is about to stop.",
}
_RETRY = {"headers": {"Retry-After": {"description": "In seconds.", "schema": {"type": "integer"}}}}
_STREAM = (
    "Server-sent events, of which each has as its data the JSON of {}, or of an error that ends the stream. "
    "OpenAI's completions close with [DONE]."
)


def build_document(app: FastAPI, public_paths: Container[str]) -> Json:
    routes = set(routes_of(app))
    paths: dict[str, Json] = {}
    for tag, group in GROUPS.items():
        for key, operation in group.operations.items():
            method, path = key.split()
            if (method, path) in routes:
                paths.setdefault(path, {})[method.lower()] = _describe(key, operation, tag, path in public_paths)
    bodies = dict.fromkeys(each.body for group in GROUPS.values() for each in group.operations.values() if each.body)
    schemas = body_schemas(bodies) | {name: schema_of(shape) for name, shape in REPLIES.items()}
    return {
        "openapi": "3.1.0",
        "info": {"title": app.title, "version": __version__, "description": DESCRIPTION},
        "tags": [{"name": tag} for tag in GROUPS],
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": SECURITY},
    }


def routes_of(app: FastAPI) -> list[tuple[str, str]]:
    """Methods and paths. HEAD goes without saying."""
    flatten: Any = getattr(routing, "iter_route_contexts", list)  # Older releases keep included routes flat.
    return [(method, route.path_format) for route in flatten(app.routes) for method in route.methods - {"HEAD"}]


def _describe(key: str, operation: Operation, tag: str, is_public: bool) -> Json:
    statuses = {431, 500, 503} | (set() if is_public else {400, 401, 404, 413})
    statuses |= ({403, 409} if tag == ADMIN else set()) | ({408, 429} if operation.example else set())
    described = {
        "operationId": "_".join(re.findall(r"[a-z0-9]+", key.lower())),
        "summary": operation.summary + (" (with the admin key)" if tag == ADMIN else ""),
        "tags": [tag],
        "security": [] if is_public else [{name: []} for name in SECURITY],
        "parameters": _parameters(key, operation),
        "responses": {"200": _success(operation)} | {str(status): _error(status, tag) for status in sorted(statuses)},
    }
    return described | ({"requestBody": _request_body(operation)} if operation.example else {})


def _parameters(key: str, operation: Operation) -> list[Json]:
    query = schema_of(operation.query)
    places = [(name, "path", True, schema_of(str)) for name in re.findall(r"\{(\w+)\}", key)]
    places += [(name, "query", name in query["required"], schema) for name, schema in query["properties"].items()]
    return [dict(zip(("name", "in", "required", "schema"), place, strict=True)) for place in places]


def _request_body(operation: Operation) -> Json:
    schema = named(operation.body.__name__) if operation.body else schema_of({"model": str})
    content: Json = {"application/json": {"schema": schema, "example": operation.example}}
    if operation.takes_file:
        content["application/yaml"] = content["application/json"]
        content["multipart/form-data"] = {"schema": schema_of({"config_file?": str, "request?": str})}
    return {"required": True, "content": content}


def _success(operation: Operation) -> Json:
    content: Json = {}
    if operation.reply:
        content["application/json"] = {"schema": schema_of(operation.reply)}
    if operation.event:
        stream = {"description": _STREAM.format(operation.event)}
        content["text/event-stream"] = {"schema": stream, "x-event-data": named(operation.event)}
    if operation.text:
        content[operation.text] = {"schema": schema_of(str)}
    return {"description": "Success."} | ({"content": content} if content else {})


def _error(status: int, tag: str) -> Json:
    error = {"description": ERRORS[status], "content": {"application/json": {"schema": named(GROUPS[tag].error)}}}
    return error | (_RETRY if status in (429, 503) else {})
