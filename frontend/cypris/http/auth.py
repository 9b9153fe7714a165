"""API keys. Every route needs one unless it is listed as public."""

import hashlib
import hmac
import os
from collections.abc import Sequence

from starlette.types import ASGIApp, Receive, Scope, Send

from cypris.errors import ApiError
from cypris.http.replies import error_response, route_path


def private_name(scope: Scope, name: str) -> bytes:
    """What the core files something under. Each API key has names of its own."""
    return hashlib.sha256(scope.get("cypris.key", b"") + b"\0" + name.encode()).digest()


def find_key(scope: Scope, keys: Sequence[str]) -> bytes:
    """The one of these that the request has, if any."""
    headers = dict(scope["headers"])
    scheme, _, bearer = headers.get(b"authorization", b"").partition(b" ")
    offers = [headers.get(b"x-api-key", b""), bearer.strip() if scheme.lower() == b"bearer" else b""]
    return next((key for offer in offers for key in map(os.fsencode, keys) if hmac.compare_digest(offer, key)), b"")


class RequireKey:
    def __init__(self, app: ASGIApp, keys: tuple[str, ...], public_paths: set[str]) -> None:
        self._app, self._keys, self._public_paths = app, keys, public_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["cypris.key"] = key = find_key(scope, self._keys)
        if key or scope["method"] == "OPTIONS" or route_path(scope) in self._public_paths:
            await self._app(scope, receive, send)
            return
        message = "Unauthorized: send a valid key as 'Authorization: Bearer KEY' or 'x-api-key: KEY'"
        await error_response(ApiError(401, message, code="invalid_api_key"), scope)(scope, receive, send)
