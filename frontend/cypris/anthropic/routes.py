"""The routes under /v1/messages."""

from collections.abc import Callable
from functools import partial

from fastapi import APIRouter, Response

from cypris.anthropic.requests import FIELD_NAMES, translate
from cypris.anthropic.schema import MessagesBody
from cypris.anthropic.wording import MessageResponse, MessageWording
from cypris.engine_client import EngineClient
from cypris.errors import BadRequestError
from cypris.generation import Generation
from cypris.http.intake import Answer, body_endpoint
from cypris.http.replies import json_response
from cypris.openai.requests import chat_prompt, chat_request
from cypris.openai.schema import ChatBody
from cypris.served_model import ServedModel
from cypris.translation.body import read_translated
from cypris.translation.chat import Chat

Reply = Callable[[MessagesBody, ChatBody, ServedModel, dict[str, str]], Response]


def anthropic_routes(engine: EngineClient) -> APIRouter:
    router = APIRouter()

    def route(path: str, reply: Reply) -> None:
        def answer(body: MessagesBody, ignored: list[str]) -> Answer:
            model = body.served_model(engine.require_catalog())
            chat = Chat(ignored, FIELD_NAMES, model.abilities)
            translated = translate(body, chat)
            return chat.after_images(translated, model, lambda: reply(body, translated, model, chat.headers()))

        router.add_route(path, body_endpoint(engine, partial(read_translated, kind=MessagesBody), answer), ["POST"])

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
    tokens = chat_prompt(translated, model).tokens
    return json_response({"input_tokens": len(tokens)}, headers=headers)
