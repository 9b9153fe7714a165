"""The routes under /v1/messages."""

from collections.abc import Callable

from fastapi import APIRouter, Request, Response

from cypris.anthropic.requests import FIELD_NAMES, translate
from cypris.anthropic.schema import MessagesBody
from cypris.anthropic.wording import MessageResponse, MessageWording
from cypris.engine_client import EngineClient
from cypris.errors import BadRequestError
from cypris.generation import Generation
from cypris.http.intake import answer_body
from cypris.http.replies import json_response
from cypris.images.loader import Waiting
from cypris.openai.requests import chat_prompt, chat_request
from cypris.openai.schema import ChatBody
from cypris.served_model import ServedModel
from cypris.translation.body import read_translated
from cypris.translation.chat import Chat

Answer = Callable[[MessagesBody, ChatBody, ServedModel, dict[str, str]], Response]


def anthropic_routes(engine: EngineClient) -> APIRouter:
    router = APIRouter()

    def route(path: str, answer: Answer) -> None:
        def respond(body: MessagesBody, ignored: list[str]) -> Response | Waiting[Response]:
            model = body.served_model(engine.require_catalog())
            translated = translate(body, chat := Chat(ignored, FIELD_NAMES, model.abilities))
            return chat.answer(translated, model, lambda: answer(body, translated, model, chat.headers()))

        async def endpoint(request: Request) -> Response:
            return await answer_body(engine, request, lambda raw: read_translated(raw, MessagesBody), respond)

        router.add_route(path, endpoint, ["POST"])

    def create(body: MessagesBody, translated: ChatBody, model: ServedModel, headers: dict[str, str]) -> Response:
        request = chat_request(translated, model)
        if (tokens := len(request.prompts[0].tokens)) > (most := model.max_model_len - 1):
            # Agents look for these words, and shorten the conversation by the numbers.
            raise BadRequestError(None, f"prompt is too long: {tokens} tokens > {most} maximum")
        generation, name = Generation(engine, model, request), model.reply_name(body.model)
        wording = MessageWording(generation, name, hide_thinking=body.thinking.display == "omitted")
        return MessageResponse(generation, wording, headers, stream=body.stream)

    route("/v1/messages", create)
    route("/v1/messages/count_tokens", _count)
    return router


def _count(body: MessagesBody, translated: ChatBody, model: ServedModel, headers: dict[str, str]) -> Response:
    tokens = chat_prompt(translated, translated.messages, model).tokens
    return json_response({"input_tokens": len(tokens)}, headers=headers)
