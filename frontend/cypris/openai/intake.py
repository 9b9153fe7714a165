"""From a body's bytes to a generation and its wording, wherever the bytes came from."""

from typing import TypeVar

from cypris.bodies.decoding import decode_fields, parse
from cypris.bodies.fields import ModelBody
from cypris.bodies.unsupported import OFF_VALUES, refuse_unsupported
from cypris.engine_client import EngineClient
from cypris.generation import Generation
from cypris.generation.wording import Wording
from cypris.openai.habits import tidy
from cypris.openai.requests import chat_request, completion_request
from cypris.openai.schema import ChatBody, CompletionBody
from cypris.openai.tools import skipped_tools
from cypris.openai.wording import ChatWording, CompletionWording
from cypris.served_model import ServedModel
from cypris_proto.config import BatchConfig, HttpConfig

Body = TypeVar("Body", bound=ModelBody)


def read_fields(raw: bytes, kind: type[Body]) -> tuple[Body, list[str]]:
    """The body, and the names of the fields that it ignores."""
    sent = decode_fields(raw)
    refuse_unsupported(sent, kind.__struct_fields__)
    fields, understood = tidy(sent, kind)
    body = parse(fields, kind)
    ignored = [name for name in sent if name not in understood and name not in OFF_VALUES]
    if isinstance(body, ChatBody):
        ignored += skipped_tools(body)
    return body, ignored


def prepare(
    body: ChatBody | CompletionBody, engine: EngineClient, model: ServedModel, options: HttpConfig | BatchConfig
) -> tuple[Generation, Wording]:
    if body.return_tokens_as_token_ids is None:
        body.return_tokens_as_token_ids = options.return_tokens_as_token_ids
    if isinstance(body, ChatBody):
        generation = Generation(engine, model, chat_request(body, model))
        return generation, ChatWording(body, model, generation, options.response_role)
    generation = Generation(engine, model, completion_request(body, model))
    return generation, CompletionWording(body, model, generation)
