"""Decides whether a request is taken at all, before its body is read."""

from starlette.types import ASGIApp, Receive, Scope, Send

from cypris.engine_client import EngineClient
from cypris.errors import ApiError
from cypris.http.replies import error_response, route_path
from cypris.http.room import SHARE, Room

# They end or watch work that is open, so neither a drain nor overload refuses them.
ALWAYS_TAKEN = {"/api/extra/abort", "/api/extra/generate/check"}


def refuse_while_draining(scope: Scope) -> None:
    if scope["app"].state.draining:
        raise ApiError(503, "the server is shutting down", code="server_draining")


class Gate:
    def __init__(self, app: ASGIApp, engine: EngineClient, work_paths: set[str]) -> None:
        """Requests to `work_paths` need room at an engine. Any with a body need room here."""
        self._app, self._engine, self._work_paths, self._room = app, engine, work_paths, Room()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] in ("GET", "HEAD", "OPTIONS") or (path := route_path(scope)) in ALWAYS_TAKEN:
            await self._app(scope, receive, send)
            return
        try:
            refuse_while_draining(scope)
            if path in self._work_paths:
                self._engine.require_room()
            share = scope[SHARE] = self._room.enter()
        except ApiError as error:
            await error_response(error, scope)(scope, receive, send)
            return
        try:
            await self._app(scope, receive, send)
        finally:
            share.leave()
