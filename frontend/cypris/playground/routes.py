"""The page's files, which are public and say nothing of the model, and the one route that does."""

from pathlib import Path

from fastapi import APIRouter, Request, Response

from cypris.engine_client import EngineClient
from cypris.http.replies import json_response
from cypris.offload import offload
from cypris.openai.requests import CHAT_TEMPERATURE

MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
FILES = {
    "/" if file.name == "index.html" else f"/playground/{file.name}": file
    for file in Path(__file__).with_name("static").iterdir()
    if file.suffix in MEDIA_TYPES
}
HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


def playground_routes(engine: EngineClient) -> APIRouter:
    router = APIRouter()

    def serve(path: str, file: Path) -> None:
        async def endpoint(request: Request) -> Response:
            return Response(file.read_bytes(), headers=HEADERS, media_type=MEDIA_TYPES[file.suffix])

        router.add_route(path, endpoint, ["GET"])

    @router.get("/playground/model")
    async def describe(name: str = "") -> Response:
        catalog = engine.require_catalog()
        model = await offload(0, lambda: catalog.model(name), is_slow=catalog.is_slow(name))
        return json_response(
            {
                "name": model.names[0],
                "choices": [catalog.base.names[0], *catalog.adapters],
                "context": model.max_model_len,
                "max_logprobs": model.max_logprobs,
                "can_generate": model.abilities.generates,
                "can_chat": model.prompts.template.usable,
                "defaults": {
                    "chat": {"temperature": CHAT_TEMPERATURE, **model.sampling_defaults},
                    "completion": model.sampling_defaults,
                },
            }
        )

    for path, file in FILES.items():
        serve(path, file)
    return router
