"""The ASGI application: routes, guards and error handlers."""

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from cypris import __version__
from cypris.admin.routes import admin_routes
from cypris.anthropic.routes import anthropic_routes
from cypris.bodies.decoding import Json
from cypris.embeddings.dialects import BODIES
from cypris.embeddings.routes import TRUNCATED_HEADER, embedding_routes
from cypris.engine_client import EngineClient
from cypris.errors import ApiError
from cypris.http.auth import RequireKey
from cypris.http.body import IGNORED_HEADER
from cypris.http.gate import Gate, refuse_while_draining
from cypris.http.openapi import serve_openapi
from cypris.http.replies import error_response, json_response
from cypris.http.trace import ID_HEADER
from cypris.http.tracing import POLLED_PATHS, Tracing
from cypris.kobold.routes import kobold_routes
from cypris.openai.routes import openai_routes
from cypris.playground.routes import FILES, playground_routes
from cypris.responses.routes import responses_routes
from cypris_proto.config import HttpConfig

PUBLIC_PATHS = {*POLLED_PATHS, "/version", "/.well-known/serviceinfo", *FILES}
WORK_PATHS = {  # Those that give an engine work.
    *("/v1/completions", "/v1/chat/completions", "/v1/messages", "/v1/responses"),
    *("/api/v1/generate", "/api/latest/generate", "/api/extra/generate/stream", *BODIES),
}


def build_app(engine: EngineClient, config: HttpConfig) -> FastAPI:
    app = FastAPI(title="Cypris", version=__version__, openapi_url=None)
    app.state.engine, app.state.draining = engine, False
    app.include_router(openai_routes(engine, config))
    app.include_router(anthropic_routes(engine))
    app.include_router(responses_routes(engine))
    app.include_router(kobold_routes(engine))
    app.include_router(embedding_routes(engine))
    app.include_router(playground_routes(engine))
    app.include_router(admin_routes(engine, config.admin_key))
    serve_openapi(app, PUBLIC_PATHS)

    @app.api_route("/health", methods=["GET", "HEAD"])
    @app.api_route("/health/ready", methods=["GET", "HEAD"])
    async def ready(request: Request) -> Response:
        refuse_while_draining(request.scope)
        engine.require_ready()
        return Response()

    @app.api_route("/health/live", methods=["GET", "HEAD"])
    async def live() -> Response:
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

    _add_guards(app, engine, config)
    return app


def _add_guards(app: FastAPI, engine: EngineClient, config: HttpConfig) -> None:
    """From the inside out."""
    app.add_middleware(Gate, engine=engine, work_paths=WORK_PATHS)
    if config.api_keys:
        keys = (*config.api_keys, config.admin_key) if config.admin_key else config.api_keys
        app.add_middleware(RequireKey, keys=keys, public_paths=PUBLIC_PATHS)
    app.add_middleware(  # It answers preflight requests, which carry no key.
        CORSMiddleware,
        allow_origins=config.allowed_origins,
        allow_methods=config.allowed_methods,
        allow_headers=config.allowed_headers,
        allow_credentials=config.allow_credentials,
        expose_headers=[IGNORED_HEADER, TRUNCATED_HEADER, ID_HEADER, "request-id", "retry-after"],
    )
    app.add_middleware(Tracing)


def _listing(request: Request, name: str, path: str) -> Json:
    """Servers and clients disagree on what the URL's field is called."""
    url = request.scope["root_path"] + path
    return {"name": name, "version": "1", "rel_url": url, "relative_url": url}
