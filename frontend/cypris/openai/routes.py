"""The routes under /v1."""

import time
from collections.abc import Callable
from typing import TypeVar

from fastapi import APIRouter, Request, Response

from cypris.engine_client import EngineClient
from cypris.errors import BadRequestError
from cypris.generation import Generation
from cypris.http.body import decode_fields, ignored_fields_header, parse, read_body
from cypris.http.offload import INLINE_BYTES, offload
from cypris.http.replies import GenerationResponse, Json, json_response
from cypris.openai.requests import chat_prompt, chat_request, completion_request
from cypris.openai.schema import ChatBody, CompletionBody, DetokenizeBody, ModelBody, TokenizeBody
from cypris.openai.unsupported import OFF_VALUES, refuse_unsupported
from cypris.openai.wording import ChatWording, CompletionWording
from cypris.served_model import ServedModel
from cypris.text.detokenizer import detokenize
from cypris_proto.config import HttpConfig

Body = TypeVar("Body", bound=ModelBody)
Headers = dict[str, str]

RUNS_TEMPLATE = INLINE_BYTES + 1  # A template is a program, whose time the body's size does not bound.


def openai_routes(engine: EngineClient, config: HttpConfig) -> APIRouter:
    router, started = APIRouter(), int(time.time())

    def route(
        path: str, kind: type[Body], answer: Callable[[Body, ServedModel, Headers], Response], least_size: int = 0
    ) -> None:
        """`answer` may run on a thread. Plain routes skip FastAPI's own parsing, which a first token would wait for."""

        def read_and_answer(raw: bytes) -> Response:
            refuse_unsupported(fields := decode_fields(raw))
            body, model = parse(fields, kind), engine.require_model()
            model.resolve_name(body.model)
            unknown = (name for name in fields if name not in kind.__struct_fields__ and name not in OFF_VALUES)
            return answer(body, model, ignored_fields_header(unknown))

        async def endpoint(request: Request) -> Response:
            raw = await read_body(request)
            return await offload(max(len(raw), least_size), lambda: read_and_answer(raw))

        router.add_route(path, endpoint, ["POST"])

    def card(model: ServedModel, name: str) -> Json:
        return {
            "id": name,
            "object": "model",
            "created": started,
            "owned_by": "cypris",
            "root": model.source,
            "parent": None,
            "max_model_len": model.max_model_len,
        }

    def complete(body: CompletionBody, model: ServedModel, headers: Headers) -> Response:
        generation = Generation(engine, model, completion_request(body, model))
        return GenerationResponse(generation, CompletionWording(body, model, generation), headers, stream=body.stream)

    def chat(body: ChatBody, model: ServedModel, headers: Headers) -> Response:
        generation = Generation(engine, model, chat_request(body, model))
        wording = ChatWording(body, model, generation, config.response_role)
        return GenerationResponse(generation, wording, headers, stream=body.stream)

    @router.get("/v1/models")
    async def models() -> Response:
        model = engine.require_model()
        return json_response({"object": "list", "data": [card(model, name) for name in model.names]})

    @router.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        model = engine.require_model()
        return json_response(card(model, model.resolve_name(name)))

    route("/v1/completions", CompletionBody, complete)
    route("/v1/chat/completions", ChatBody, chat, RUNS_TEMPLATE)
    for prefix in ("/v1", ""):
        route(f"{prefix}/tokenize", TokenizeBody, _tokenize, RUNS_TEMPLATE)
        route(f"{prefix}/detokenize", DetokenizeBody, _detokenize)
    return router


def _tokenize(body: TokenizeBody, model: ServedModel, headers: Headers) -> Response:
    if body.prompt is not None and body.messages is None:
        tokens = model.prompts.from_text(body.prompt, add_bos=body.adds_bos(True))
    elif body.prompt is None and body.messages is not None:
        tokens = chat_prompt(body, body.messages, model)
    else:
        raise BadRequestError("prompt", "send either it or messages")
    return json_response(
        {"tokens": tokens, "count": len(tokens), "max_model_len": model.max_model_len}, headers=headers
    )


def _detokenize(body: DetokenizeBody, model: ServedModel, headers: Headers) -> Response:
    text = detokenize(model.prompts.vocabulary, model.prompts.check_ids("tokens", body.tokens))
    return json_response({"prompt": text}, headers=headers)
