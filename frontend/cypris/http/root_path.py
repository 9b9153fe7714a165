"""Serves --root-path behind proxies that leave the prefix on, as well as those that strip it."""

from fastapi import FastAPI
from starlette.responses import RedirectResponse
from starlette.routing import Match
from starlette.types import Receive, Scope, Send

from cypris.http.replies import route_path
from cypris.http.tracing import Tracing


class EitherPrefix:
    """uvicorn takes the prefix for stripped, and puts it in front of every path. So it may be there twice."""

    def __init__(self, app: FastAPI) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        prefix = scope["root_path"]
        rest = route_path(scope)
        # A prefix such as /api is also how some routes begin, and they come first.
        if f"{rest}/".startswith(f"{prefix}/") and not self._has_route(scope):
            if rest == prefix:  # The page's links are relative, so its address has to end in a slash.
                query = scope["query_string"].decode("latin-1")
                redirect = RedirectResponse(f"{prefix}/{query and '?'}{query}")
                await Tracing(redirect)({**scope, "app": self._app}, receive, send)
                return
            scope = {**scope, "path": rest}
        await self._app(scope, receive, send)

    def _has_route(self, scope: Scope) -> bool:
        return any(route.matches(dict(scope))[0] != Match.NONE for route in self._app.routes)
