"""API keys. Every route needs one unless it is listed here as public."""

import hmac
import os

from starlette.types import ASGIApp, Receive, Scope, Send

from cypris.errors import ApiError
from cypris.http.replies import error_response

PUBLIC_PATHS = ("/health", "/version", "/metrics")


class RequireKey:
    def __init__(self, app: ASGIApp, keys: tuple[str, ...]) -> None:
        self._app = app
        self._keys = [os.fsencode(key) for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        public = scope["method"] == "OPTIONS" or scope["path"].removeprefix(scope["root_path"]) in PUBLIC_PATHS
        if public or self._has_key(scope):
            await self._app(scope, receive, send)
            return
        message = "Unauthorized: send a valid key as 'Authorization: Bearer KEY' or 'x-api-key: KEY'"
        await error_response(ApiError(401, message, code="invalid_api_key"))(scope, receive, send)

    def _has_key(self, scope: Scope) -> bool:
        headers = dict(scope["headers"])
        scheme, _, bearer = headers.get(b"authorization", b"").partition(b" ")
        offers = [headers.get(b"x-api-key", b""), bearer.strip() if scheme.lower() == b"bearer" else b""]
        return any(hmac.compare_digest(offer, key) for offer in offers for key in self._keys)
