"""The routes under /v1/responses."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from fastapi import APIRouter, Request, Response

from cypris.bodies.lowering import require_generation
from cypris.engine_client import EngineClient
from cypris.errors import BadRequestError
from cypris.generation import Generation
from cypris.http.body import body_limit, read_body
from cypris.http.intake import Answer, respond
from cypris.http.replies import json_response
from cypris.offload import offload
from cypris.openai.requests import chat_prompt, chat_request
from cypris.openai.schema import ChatBody
from cypris.responses.requests import FIELD_NAMES, translate, truncated
from cypris.responses.schema import ResponsesBody
from cypris.responses.store import Conversation, Store
from cypris.responses.tools import Toolbox
from cypris.responses.wording import ResponseWording, StoringResponse
from cypris.served_model import ServedModel
from cypris.translation.body import read_translated
from cypris.translation.chat import Chat


@dataclass(frozen=True)
class _Asked:
    body: ResponsesBody
    translated: ChatBody
    conversation: Conversation
    toolbox: Toolbox
    headers: dict[str, str]


def responses_routes(engine: EngineClient) -> APIRouter:
    router = APIRouter()

    def route(path: str, reply: Callable[[_Asked, ServedModel], Response]) -> None:
        def answer(body: ResponsesBody, conversation: Conversation, ignored: list[str]) -> Answer:
            model = body.served_model(engine.require_catalog())
            require_generation(model)
            chat = Chat(ignored, FIELD_NAMES, model.abilities)
            toolbox = Toolbox(chat)
            whole = translate(body, conversation.earlier, conversation.items, chat, toolbox)

            def work() -> Response:
                translated = truncated(whole, model) if body.truncation == "auto" else whole
                return reply(_Asked(body, translated, conversation, toolbox, chat.headers()), model)

            return chat.after_images(whole, model, work)

        async def endpoint(request: Request) -> Response:
            raw = await read_body(request, most := body_limit(engine.sees_images))
            body, ignored = await offload(len(raw), lambda: read_translated(raw, ResponsesBody))
            conversation = Conversation(Store(engine, request.scope), body.previous_response_id, len(raw), most)
            await conversation.load(body.items())
            work = partial(answer, body, conversation, ignored)
            return await respond(engine, request, conversation.size, work, is_slow=body.is_slow())

        router.add_route(path, endpoint, ["POST"])

    def create(asked: _Asked, model: ServedModel) -> Response:
        body, generation = asked.body, Generation(engine, model, chat_request(asked.translated, model))
        name, response_id = model.reply_name(body.model), asked.conversation.response_id
        wording = ResponseWording(body, generation, name, asked.toolbox, response_id)
        stored = asked.conversation if body.store else None
        return StoringResponse(generation, wording, asked.headers, stored, stream=body.stream)

    route("/v1/responses", create)
    route("/v1/responses/input_tokens", _count)

    @router.get("/v1/responses/{response_id}")
    async def retrieve(request: Request, response_id: str) -> Response:
        if request.query_params.get("stream", "").lower() == "true":
            raise BadRequestError("stream", "a stored response comes only whole")
        return json_response(await Store(engine, request.scope).get(response_id))

    @router.delete("/v1/responses/{response_id}")
    async def delete(request: Request, response_id: str) -> Response:
        await Store(engine, request.scope).delete(response_id)
        return json_response({"id": response_id, "object": "response.deleted", "deleted": True})

    @router.post("/v1/responses/{response_id}/cancel")
    async def cancel() -> Response:
        raise BadRequestError(None, "no response runs in the background; to cancel one, close its connection")

    return router


def _count(asked: _Asked, model: ServedModel) -> Response:
    tokens = chat_prompt(asked.translated, model).tokens
    return json_response({"object": "response.input_tokens", "input_tokens": len(tokens)}, headers=asked.headers)
