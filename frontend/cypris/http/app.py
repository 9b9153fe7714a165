"""The ASGI application: routes, guards and error handlers."""

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from cypris import __version__
from cypris.admin.routes import admin_routes
from cypris.anthropic.routes import anthropic_routes
from cypris.embeddings.routes import TRUNCATED_HEADER, embedding_routes
from cypris.engine_client import EngineClient
from cypris.errors import ApiError
from cypris.http.auth import RequireKey
from cypris.http.body import IGNORED_HEADER
from cypris.http.replies import Json, error_response, json_response
from cypris.kobold.routes import kobold_routes
from cypris.openai.routes import openai_routes
from cypris.playground.routes import FILES, playground_routes
from cypris.responses.routes import responses_routes
from cypris_proto.config import HttpConfig

PUBLIC_PATHS = {"/health", "/version", "/metrics", "/.well-known/serviceinfo", *FILES}


def build_app(engine: EngineClient, config: HttpConfig) -> FastAPI:
    app = FastAPI(title="Cypris", version=__version__, openapi_url=None)
    app.include_router(openai_routes(engine, config))
    app.include_router(anthropic_routes(engine))
    app.include_router(responses_routes(engine))
    app.include_router(kobold_routes(engine))
    app.include_router(embedding_routes(engine))
    app.include_router(playground_routes(engine))
    app.include_router(admin_routes(engine, config.admin_key))

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        engine.require_model()
        return Response()

    @app.get("/version")
    async def version() -> Response:
        return json_response({"version": __version__})

    @app.get("/.well-known/serviceinfo")
    async def service_info(request: Request) -> Response:
        apis = {
            "openai": _listing(request, "OpenAI API", "/v1"),
            "koboldai": _listing(request, "KoboldAI API", "/api"),
        }
        return json_response({"version": "0.2", "software": {"name": "Cypris", "version": __version__}, "api": apis})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(await engine.metrics(), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(ApiError)
    async def refuse(request: Request, error: ApiError) -> Response:
        return error_response(error, request.scope)

    @app.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> Response:
        response = error_response(ApiError(error.status_code, error.detail), request.scope)
        response.headers.update(error.headers or {})
        return response

    @app.exception_handler(Exception)
    async def internal_error(request: Request, error: Exception) -> Response:
        return error_response(
            ApiError(500, "the frontend failed on this request; its log has the cause"), request.scope
        )

    if config.api_keys:
        keys = (*config.api_keys, config.admin_key) if config.admin_key else config.api_keys
        app.add_middleware(RequireKey, keys=keys, public_paths=PUBLIC_PATHS)
    # Added last, so it is outermost: it answers preflight requests, which carry no key.
    app.add_middleware(
        CORSMiddleware,
        allow_origins=config.allowed_origins,
        allow_methods=config.allowed_methods,
        allow_headers=config.allowed_headers,
        allow_credentials=config.allow_credentials,
        expose_headers=[IGNORED_HEADER, TRUNCATED_HEADER, "x-request-id"],
    )
    return app


def _listing(request: Request, name: str, path: str) -> Json:
    """Servers and clients disagree on what the URL's field is called."""
    url = request.scope["root_path"] + path
    return {"name": name, "version": "1", "rel_url": url, "relative_url": url}
