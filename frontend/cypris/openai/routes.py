"""The routes under /v1."""

import asyncio
import time
from typing import TypeVar

from fastapi import APIRouter, Request, Response

from cypris.engine_client import EngineClient
from cypris.errors import BadRequestError
from cypris.generation import Generation
from cypris.http.body import ignored_fields_header, parse, read_fields
from cypris.http.replies import GenerationResponse, Json, json_response
from cypris.openai.requests import chat_prompt, chat_request, completion_request
from cypris.openai.schema import ChatBody, CompletionBody, DetokenizeBody, ModelBody, TokenizeBody
from cypris.openai.unsupported import OFF_VALUES, refuse_unsupported
from cypris.openai.wording import ChatWording, CompletionWording
from cypris.served_model import ServedModel
from cypris.text.detokenizer import detokenize
from cypris_proto.config import HttpConfig

Body = TypeVar("Body", bound=ModelBody)


def openai_routes(engine: EngineClient, config: HttpConfig) -> APIRouter:
    router, started = APIRouter(), int(time.time())

    async def read(request: Request, kind: type[Body]) -> tuple[Body, ServedModel, dict[str, str]]:
        """The body, the model that it names, and the reply's headers."""
        fields = await read_fields(request)
        refuse_unsupported(fields)
        body, model = parse(fields, kind), engine.require_model()
        model.resolve_name(body.model)
        unknown = (name for name in fields if name not in kind.__struct_fields__ and name not in OFF_VALUES)
        return body, model, ignored_fields_header(unknown)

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

    async def completions(request: Request) -> Response:
        body, model, headers = await read(request, CompletionBody)
        generation = Generation(engine, model, await completion_request(body, model))
        return GenerationResponse(generation, CompletionWording(body, model, generation), headers, stream=body.stream)

    async def chat_completions(request: Request) -> Response:
        body, model, headers = await read(request, ChatBody)
        generation = Generation(engine, model, await chat_request(body, model))
        wording = ChatWording(body, model, generation, config.response_role)
        return GenerationResponse(generation, wording, headers, stream=body.stream)

    # As plain routes, these skip FastAPI's parameter handling, which a first token would wait for.
    router.add_route("/v1/completions", completions, ["POST"])
    router.add_route("/v1/chat/completions", chat_completions, ["POST"])

    @router.get("/v1/models")
    async def models() -> Response:
        model = engine.require_model()
        return json_response({"object": "list", "data": [card(model, name) for name in model.names]})

    @router.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        model = engine.require_model()
        return json_response(card(model, model.resolve_name(name)))

    @router.post("/v1/tokenize")
    @router.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        body, model, headers = await read(request, TokenizeBody)
        if body.prompt is not None and body.messages is None:
            tokens = await model.prompts.from_text(body.prompt, add_bos=body.adds_bos(True))
        elif body.prompt is None and body.messages is not None:
            tokens = await chat_prompt(body, body.messages, model)
        else:
            raise BadRequestError("prompt", "send either it or messages")
        reply = {"tokens": tokens, "count": len(tokens), "max_model_len": model.max_model_len}
        return json_response(reply, headers=headers)

    @router.post("/v1/detokenize")
    @router.post("/detokenize")
    async def detokenize_tokens(request: Request) -> Response:
        body, model, headers = await read(request, DetokenizeBody)
        tokens = model.prompts.check_ids("tokens", body.tokens)
        text = await asyncio.to_thread(detokenize, model.prompts.vocabulary, tokens)
        return json_response({"prompt": text}, headers=headers)

    return router
