"""The routes under /api."""

from collections.abc import Awaitable, Callable
from functools import partial

from fastapi import APIRouter, Request, Response

from cypris.bodies.decoding import Json, decode_fields, parse
from cypris.engine_client import EngineClient
from cypris.errors import BadRequestError
from cypris.generation import Generation
from cypris.http.auth import private_name
from cypris.http.body import body_limit, ignored_fields_header, read_body
from cypris.http.intake import Answer, respond
from cypris.http.replies import json_response
from cypris.images.deferring import after_images
from cypris.images.pictures import Picture
from cypris.kobold.replies import KeyedResponse, KoboldResponse, KoboldWording
from cypris.kobold.requests import kobold_pictures, kobold_request
from cypris.kobold.schema import CountBody, KeyBody, SoftPromptBody
from cypris.kobold.soft_prompts import NAME_PREFIX, choose, read_choice, soft_prompts, take_model
from cypris.offload import Result, offload
from cypris.served_model import ServedModel

# Clients choose what to send by the two versions.
_KOBOLDCPP: Json = {"result": "KoboldCpp", "version": "1.63"}
FACTS: dict[str, Callable[[ServedModel], Json]] = {
    "/v1/model": lambda model: {"result": NAME_PREFIX + model.names[0]},
    "/v1/info/version": lambda _: {"result": "1.2.4"},
    "/v1/config/max_length": lambda model: {"value": model.max_model_len // 2},
    "/v1/config/max_context_length": lambda model: {"value": model.max_model_len},
    "/extra/version": lambda model: _KOBOLDCPP | ({"vision": True} if model.abilities.images else {}),
    "/extra/true_max_context_length": lambda model: {"value": model.max_model_len},
    "/extra/preloadstory": lambda _: {},
}


def kobold_routes(engine: EngineClient) -> APIRouter:
    router = APIRouter()

    def route(path: str, endpoint: Callable[[Request], Awaitable[Response]], *methods: str) -> None:
        for spelling in {path, path.replace("/v1/", "/latest/")}:
            router.add_route(f"/api{spelling}", endpoint, methods)

    async def tell(fact: Callable[[ServedModel], Json], request: Request) -> Response:
        return json_response(fact(engine.require_model()))

    async def generate(request: Request, *, stream: bool) -> Response:
        choice = await read_choice(engine, request.scope)

        def read(raw: bytes) -> Answer:
            catalog, fields = engine.require_catalog(), decode_fields(raw or b"{}")
            model = take_model(catalog, fields, choice)
            pictures, salt = kobold_pictures(fields, model)
            return after_images(model, pictures, salt, partial(answer, fields, model, pictures))

        def answer(fields: Json, model: ServedModel, pictures: list[Picture]) -> Response:
            asked, genkey, ignored = kobold_request(fields, model, pictures)
            if stream and asked.n > 1:
                raise BadRequestError("n", "a Kobold stream holds one choice; use /api/v1/generate")
            generation, headers = Generation(engine, model, asked), ignored_fields_header(ignored)
            if genkey:
                return KeyedResponse(engine, private_name(request.scope, genkey), generation, headers, stream=stream)
            return KoboldResponse(generation, KoboldWording(generation), headers, stream=stream)

        raw = await read_body(request, body_limit(engine.sees_images))
        return await respond(engine, request, len(raw), partial(read, raw), is_slow=True)  # Bans search the vocabulary.

    async def count(request: Request) -> Response:
        choice = await read_choice(engine, request.scope)

        def answer(fields: Json) -> Response:
            body, model = parse(fields, CountBody), take_model(engine.require_catalog(), fields, choice)
            tokens = model.prompts.from_text(body.prompt, add_bos=body.special)
            return json_response({"value": len(tokens), "ids": tokens})

        # On a thread if an adapter's tokenizer might have to be built.
        return await _read(request, answer, is_slow=engine.require_catalog().takes_adapters)

    async def check(request: Request) -> Response:
        text = await engine.read_note(await _read_key(request))
        return json_response({"results": [{"text": text.decode(errors="ignore")}]})

    async def abort(request: Request) -> Response:
        engine.abort_key(await _read_key(request))
        return json_response({})

    async def list_soft_prompts(request: Request) -> Response:
        return json_response({"values": [{"value": name} for name in soft_prompts(engine.require_catalog())]})

    async def get_soft_prompt(request: Request) -> Response:
        return json_response({"value": await read_choice(engine, request.scope)})

    async def set_soft_prompt(request: Request) -> Response:
        body = await _read(request, partial(parse, kind=SoftPromptBody))
        await choose(engine, request.scope, body.value)
        return json_response({})

    for path, fact in FACTS.items():
        route(path, partial(tell, fact), "GET")
    route("/v1/config/soft_prompts_list", list_soft_prompts, "GET")
    route("/v1/config/soft_prompt", get_soft_prompt, "GET")
    route("/v1/config/soft_prompt", set_soft_prompt, "PUT")
    route("/v1/generate", partial(generate, stream=False), "POST")
    route("/extra/generate/stream", partial(generate, stream=True), "POST")
    route("/extra/generate/check", check, "GET", "POST")
    route("/extra/abort", abort, "POST")
    route("/extra/tokencount", count, "POST")
    return router


async def _read(request: Request, answer: Callable[[Json], Result], *, is_slow: bool = False) -> Result:
    raw = await read_body(request)
    return await offload(len(raw), lambda: answer(decode_fields(raw or b"{}")), is_slow=is_slow)


async def _read_key(request: Request) -> bytes:
    """Kobold's keys are easy to guess, so each API key has its own. No generation has the empty one."""
    body = await _read(request, lambda fields: parse({**request.query_params, **fields}, KeyBody))
    return private_name(request.scope, body.genkey)
