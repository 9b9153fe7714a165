"""The routes under /v1."""

import time
from collections.abc import Callable
from functools import partial

from fastapi import APIRouter, Response

from cypris.bodies.decoding import Json
from cypris.catalog import Catalog, check_name
from cypris.embeddings.request import longest_input
from cypris.engine_client import EngineClient
from cypris.errors import BadRequestError, NoModelError
from cypris.http.body import ignored_fields_header
from cypris.http.generating import GenerationResponse
from cypris.http.intake import Answer, body_endpoint
from cypris.http.replies import json_response
from cypris.openai.intake import Body, prepare, read_fields
from cypris.openai.media import skipped_media
from cypris.openai.requests import after_chat_images, chat_prompt
from cypris.openai.schema import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from cypris.served_model import ServedModel
from cypris.text.detokenizer import detokenize
from cypris_proto.config import HttpConfig


def openai_routes(engine: EngineClient, config: HttpConfig) -> APIRouter:
    router, started = APIRouter(), int(time.time())

    def route(path: str, kind: type[Body], answer: Callable[[Body, ServedModel, list[str]], Answer]) -> None:
        def with_model(body: Body, ignored: list[str]) -> Answer:
            return answer(body, engine.require_catalog().model(body.model), ignored)

        router.add_route(path, body_endpoint(engine, partial(read_fields, kind=kind), with_model), ["POST"])

    def generate(body: ChatBody | CompletionBody, model: ServedModel, ignored: list[str]) -> Response:
        generation, wording = prepare(body, engine, model, config)
        return GenerationResponse(generation, wording, ignored_fields_header(ignored), stream=body.stream)

    def chat(body: ChatBody, model: ServedModel, ignored: list[str]) -> Answer:
        return after_chat_images(body, model, lambda: generate(body, model, ignored + skipped_media(body.messages)))

    @router.get("/v1/models")
    async def models() -> Response:
        try:
            catalog = engine.require_catalog()
        except NoModelError:
            return json_response({"object": "list", "data": []})
        return json_response({"object": "list", "data": [_card(catalog, name, started) for name in catalog.names]})

    @router.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        catalog = engine.require_catalog()
        check_name(catalog.names, name)
        return json_response(_card(catalog, name or catalog.names[0], started))

    route("/v1/completions", CompletionBody, generate)
    route("/v1/chat/completions", ChatBody, chat)
    for prefix in ("/v1", ""):
        route(f"{prefix}/tokenize", TokenizeBody, _tokenize)
        route(f"{prefix}/detokenize", DetokenizeBody, _detokenize)
    return router


def _card(catalog: Catalog, name: str, created: int) -> Json:
    base, adapter = catalog.base, catalog.adapters.get(name)
    model = base.with_adapter(adapter) if adapter else base
    return {
        "id": name,
        "object": "model",
        "created": created,
        "owned_by": "cypris",
        "root": model.source,
        "parent": base.names[0] if adapter else None,
        "max_model_len": model.max_model_len if model.abilities.generates else longest_input(model),
    }


def _tokenize(body: TokenizeBody, model: ServedModel, ignored: list[str]) -> Answer:
    def reply(tokens: list[int]) -> Response:
        content = {"tokens": tokens, "count": len(tokens), "max_model_len": model.max_model_len}
        return json_response(content, headers=ignored_fields_header(ignored))

    if (body.prompt is None) == (body.messages is None):
        raise BadRequestError("prompt", "send either it or messages")
    if body.prompt is not None:
        return reply(model.prompts.from_text(body.prompt, add_bos=body.adds_bos(True)))
    chat = body.as_chat()
    return after_chat_images(chat, model, lambda: reply(chat_prompt(chat, model).tokens))


def _detokenize(body: DetokenizeBody, model: ServedModel, ignored: list[str]) -> Response:
    text = detokenize(model.prompts.vocabulary, model.prompts.check_ids("tokens", body.tokens))
    return json_response({"prompt": text}, headers=ignored_fields_header(ignored))
