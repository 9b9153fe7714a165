"""Serves the OpenAPI document. It is made when it is first asked for, so that the start does not wait for it."""

import asyncio
import functools
from collections.abc import Container

from fastapi import FastAPI, Request, Response

from cypris.bodies.decoding import Json
from cypris.http.replies import json_response


def serve_openapi(app: FastAPI, public_paths: Container[str]) -> None:
    @functools.cache
    def document() -> Json:
        from cypris.http.openapi.document import build_document

        return build_document(app, public_paths)

    async def endpoint(request: Request) -> Response:
        servers = [{"url": request.scope["root_path"] or "/"}]
        return json_response(await asyncio.to_thread(document) | {"servers": servers})

    app.add_route("/openapi.json", endpoint, ["GET"])
