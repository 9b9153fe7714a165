"""What all routes reply with: JSON, errors in their API's shape, and a line in the log."""

import logging
import time
from collections.abc import Mapping

import msgspec
from fastapi import Response
from starlette.types import Receive, Scope

from cypris.bodies.decoding import Json
from cypris.errors import ApiError, OverloadedError
from cypris.http.trace import trace_of

ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "server_error",
}
ANTHROPIC_ERROR_TYPES = ERROR_TYPES | {413: "request_too_large", 500: "api_error", 503: "overloaded_error"}

log = logging.getLogger(__name__)
_encode = msgspec.json.Encoder().encode


def json_response(content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(_encode(content), status, headers, "application/json")


def error_response(error: ApiError, scope: Scope) -> Response:
    headers = {401: {"www-authenticate": "Bearer"}, 503: {"retry-after": "1"}}.get(error.status)
    if isinstance(error, OverloadedError):
        headers = {"retry-after": str(error.retry_seconds)}
    trace_of(scope).error = error
    return json_response(error_object(error, scope), error.status, headers)


def route_path(scope: Scope) -> str:
    return str(scope["path"]).removeprefix(scope["root_path"])


def error_object(error: ApiError, scope: Scope | None = None) -> Json:
    """In the shape of the API that the path belongs to."""
    path = route_path(scope) if scope else ""
    if path.startswith("/v1/messages"):
        kind = ANTHROPIC_ERROR_TYPES.get(error.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": str(error)}}
    kind = ERROR_TYPES.get(error.status, "invalid_request_error")
    reply = {"error": {"message": str(error), "type": kind, "param": error.field, "code": error.code}}
    if path.startswith("/api/"):  # Kobold's clients read the one or the other.
        reply["detail"] = {"msg": str(error), "type": kind}
    return reply


async def until_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def log_end(scope: Scope, started: float, summary: str, *, is_whole: bool, **counts: int) -> None:
    """The line of a request that reached an engine. `summary` is a format for the `counts`."""
    if log.isEnabledFor(logging.INFO):
        trace, seconds = trace_of(scope), round(time.monotonic() - started, 3)
        outcome = f"failed with {trace.error.status}" if trace.error else "finished" if is_whole else "cut short"
        fields = trace.fields(outcome=outcome, seconds=seconds, **counts)
        log.info("%s %s: %s in %.2f s", trace.title, outcome, summary.format(**counts), seconds, extra=fields)
