"""The ASGI application: routes, guards and error handlers."""

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from cypris import __version__
from cypris.engine_client import EngineClient
from cypris.errors import ApiError
from cypris.http.auth import RequireKey
from cypris.http.body import IGNORED_HEADER
from cypris.http.replies import error_response, json_response
from cypris.openai.routes import openai_routes
from cypris_proto.config import HttpConfig


def build_app(engine: EngineClient, config: HttpConfig) -> FastAPI:
    app = FastAPI(title="Cypris", version=__version__, openapi_url=None)
    app.include_router(openai_routes(engine, config))

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        engine.require_model()
        return Response()

    @app.get("/version")
    async def version() -> Response:
        return json_response({"version": __version__})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(await engine.metrics(), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(ApiError)
    async def refuse(request: Request, error: ApiError) -> Response:
        return error_response(error)

    @app.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> Response:
        response = error_response(ApiError(error.status_code, error.detail))
        response.headers.update(error.headers or {})
        return response

    @app.exception_handler(Exception)
    async def internal_error(request: Request, error: Exception) -> Response:
        return error_response(ApiError(500, "the frontend failed on this request; its log has the cause"))

    if config.api_keys:
        app.add_middleware(RequireKey, keys=config.api_keys)
    # Added last, so it is outermost: it answers preflight requests, which carry no key.
    app.add_middleware(
        CORSMiddleware,
        allow_origins=config.allowed_origins,
        allow_methods=["*"],
        allow_headers=["*"],
        expose_headers=[IGNORED_HEADER, "x-request-id"],
    )
    return app
