"""The routes under /v1."""

import time
from collections.abc import Callable

from fastapi import APIRouter, Request, Response

from cypris.bodies.decoding import Json
from cypris.catalog import Catalog, check_name
from cypris.embeddings.request import longest_input
from cypris.engine_client import EngineClient
from cypris.errors import BadRequestError, NoModelError
from cypris.http.body import ignored_fields_header
from cypris.http.generating import GenerationResponse
from cypris.http.intake import answer_body
from cypris.http.replies import json_response
from cypris.images.loader import Waiting
from cypris.openai.intake import Body, prepare, read_fields
from cypris.openai.messages import skipped_media
from cypris.openai.requests import chat_prompt, once_seen
from cypris.openai.schema import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from cypris.served_model import ServedModel
from cypris.text.detokenizer import detokenize
from cypris_proto.config import HttpConfig

Headers = dict[str, str]


def openai_routes(engine: EngineClient, config: HttpConfig) -> APIRouter:
    router, started = APIRouter(), int(time.time())

    def route(path: str, kind: type[Body], answer: Callable[[Body, ServedModel, Headers], Response]) -> None:
        """`answer` may run on a thread. Plain routes skip FastAPI's own parsing, which a first token would wait for."""

        def respond(body: Body, ignored: list[str]) -> Response | Waiting[Response]:
            model = engine.require_catalog().model(body.model)

            def work() -> Response:
                skipped = skipped_media(body.messages) if isinstance(body, ChatBody) else []
                return answer(body, model, ignored_fields_header(ignored + skipped))

            return once_seen(body, model, work) if isinstance(body, ChatBody | TokenizeBody) else work()

        async def endpoint(request: Request) -> Response:
            return await answer_body(engine, request, lambda raw: read_fields(raw, kind), respond)

        router.add_route(path, endpoint, ["POST"])

    def card(catalog: Catalog, name: str) -> Json:
        base, adapter = catalog.base, catalog.adapters.get(name)
        model = base.with_adapter(adapter) if adapter else base
        return {
            "id": name,
            "object": "model",
            "created": started,
            "owned_by": "cypris",
            "root": model.source,
            "parent": base.names[0] if adapter else None,
            "max_model_len": model.max_model_len if model.abilities.generates else longest_input(model),
        }

    def generate(body: ChatBody | CompletionBody, model: ServedModel, headers: Headers) -> Response:
        return GenerationResponse(*prepare(body, engine, model, config), headers, stream=body.stream)

    @router.get("/v1/models")
    async def models() -> Response:
        try:
            catalog = engine.require_catalog()
        except NoModelError:
            return json_response({"object": "list", "data": []})
        return json_response({"object": "list", "data": [card(catalog, name) for name in catalog.names]})

    @router.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        catalog = engine.require_catalog()
        check_name(catalog.names, name)
        return json_response(card(catalog, name or catalog.names[0]))

    route("/v1/completions", CompletionBody, generate)
    route("/v1/chat/completions", ChatBody, generate)
    for prefix in ("/v1", ""):
        route(f"{prefix}/tokenize", TokenizeBody, _tokenize)
        route(f"{prefix}/detokenize", DetokenizeBody, _detokenize)
    return router


def _tokenize(body: TokenizeBody, model: ServedModel, headers: Headers) -> Response:
    if body.prompt is not None and body.messages is None:
        tokens = model.prompts.from_text(body.prompt, add_bos=body.adds_bos(True))
    elif body.prompt is None and body.messages is not None:
        tokens = chat_prompt(body, body.messages, model).tokens
    else:
        raise BadRequestError("prompt", "send either it or messages")
    return json_response(
        {"tokens": tokens, "count": len(tokens), "max_model_len": model.max_model_len}, headers=headers
    )


def _detokenize(body: DetokenizeBody, model: ServedModel, headers: Headers) -> Response:
    text = detokenize(model.prompts.vocabulary, model.prompts.check_ids("tokens", body.tokens))
    return json_response({"prompt": text}, headers=headers)
