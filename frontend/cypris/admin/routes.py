"""Aphrodite's and vLLM's admin routes. Each is one change, which every replica makes for all frontends."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Annotated, TypeVar

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from msgspec import Meta, Struct

from cypris.bodies.decoding import decode_fields, parse
from cypris.engine_client import Change, EngineClient
from cypris.errors import ApiError, BadRequestError
from cypris.http.auth import find_key
from cypris.http.body import read_body
from cypris.http.replies import error_object, json_response
from cypris_proto.adapters import LONGEST_NAME, LONGEST_PATH, AdapterKind, AdapterSource
from cypris_proto.engine_messages import LoadAdapter, UnloadAdapter, UnloadModel

Body = TypeVar("Body", bound=Struct)
Handler = Callable[[Request], Awaitable[Response]]
Name = Annotated[str, Meta(min_length=1, max_length=LONGEST_NAME)]
Path = Annotated[str, Meta(min_length=1, max_length=LONGEST_PATH)]

STATUSES = {"request": 400, "not found": 404, "busy": 409}
SUCCESS = {"status": "success"}
NO_KEY = "Unauthorized: send the key of --admin-key as 'Authorization: Bearer KEY' or 'x-api-key: KEY'"


class NamedPath(Struct):
    name: Name
    path: Path | None = None
    local_path: Path | None = None  # Aphrodite has had both names.


class LoraName(Struct):
    lora_name: Name


class LoraLoad(LoraName):
    lora_path: Path
    load_inplace: bool = False


def admin_routes(engine: EngineClient, admin_key: str | None) -> APIRouter:
    router = APIRouter(prefix="/v1")

    def route(method: str, path: str) -> Callable[[Handler], None]:
        return lambda handler: router.add_api_route(path, _guarded(handler, admin_key), methods=[method])

    async def make(change: Change) -> None:
        done = await engine.administer(change)
        if done.fault is not None:
            raise ApiError(STATUSES[done.cause], done.fault)

    async def load(kind: AdapterKind, request: Request) -> Response:
        body = await _read(request, NamedPath)
        if not (path := body.path or body.local_path):
            raise BadRequestError("path" if kind == "lora" else "local_path", "it is required")
        await make(LoadAdapter(AdapterSource(kind, body.name, path)))
        return json_response(SUCCESS)

    async def unload(kind: AdapterKind, request: Request, parameter: str) -> Response:
        if not (name := request.query_params.get(parameter)):
            raise BadRequestError(parameter, f"it is required, as in ?{parameter}=NAME")
        await make(UnloadAdapter(kind, name))
        return json_response(SUCCESS)

    @route("POST", "/lora/load")
    async def load_lora(request: Request) -> Response:
        return await load("lora", request)

    @route("DELETE", "/lora/unload")
    async def unload_lora(request: Request) -> Response:
        return await unload("lora", request, "lora_name")

    @route("POST", "/soft_prompt/load")
    async def load_soft_prompt(request: Request) -> Response:
        return await load("soft prompt", request)

    @route("DELETE", "/soft_prompt/unload")
    async def unload_soft_prompt(request: Request) -> Response:
        return await unload("soft prompt", request, "soft_prompt_name")

    @route("POST", "/load_lora_adapter")
    async def load_lora_adapter(request: Request) -> Response:
        body = await _read(request, LoraLoad)
        await make(LoadAdapter(AdapterSource("lora", body.lora_name, body.lora_path), body.load_inplace))
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' added successfully.")

    @route("POST", "/unload_lora_adapter")
    async def unload_lora_adapter(request: Request) -> Response:
        name = (await _read(request, LoraName)).lora_name
        await make(UnloadAdapter("lora", name))
        return PlainTextResponse(f"Success: LoRA adapter '{name}' removed successfully.")

    @route("POST", "/model/load")
    async def load_model(request: Request) -> Response:
        from cypris.admin.model_file import read_upload  # With YAML and the command's flags, it would slow the start.

        content_type = request.headers.get("content-type", "")
        change, note = await asyncio.to_thread(read_upload, content_type, await read_body(request))
        await make(change)
        return json_response(SUCCESS | {"message": f"Loaded {change.model.model}.{note}"})

    @route("DELETE", "/model/unload")
    async def unload_model(_: Request) -> Response:
        await make(UnloadModel())
        return json_response(SUCCESS | {"message": "Unloaded the model."})

    return router


def _guarded(handler: Handler, admin_key: str | None) -> Handler:
    """The check belongs to the route, so no spelling of a path gets around it."""

    async def guarded(request: Request) -> Response:
        try:
            if not admin_key:
                raise ApiError(403, "the admin routes are off: start the server with --admin-key")
            if not find_key(request.scope, [admin_key]):
                raise ApiError(401, NO_KEY, code="invalid_api_key")
            return await handler(request)
        except ApiError as error:  # Aphrodite's clients read a status and a message.
            reply = error_object(error) | {"status": "error", "message": str(error)}
            return json_response(reply, error.status, {"www-authenticate": "Bearer"} if error.status == 401 else None)

    return guarded


async def _read(request: Request, kind: type[Body]) -> Body:
    return parse(decode_fields(await read_body(request)), kind)
