"""The routes for embeddings, reranking and scores."""

import asyncio
import time
from functools import partial

from fastapi import APIRouter, Response
from starlette.types import Receive, Scope, Send

from cypris.embeddings.dialects import BODIES, Body, Order, prepare, read_fields
from cypris.engine_client import EngineClient
from cypris.errors import ApiError
from cypris.http.body import ignored_fields_header
from cypris.http.intake import body_endpoint
from cypris.http.replies import error_response, json_response, log_end, until_disconnect
from cypris.http.room import pass_to_engine
from cypris.http.trace import trace_of

TRUNCATED_HEADER = "x-cypris-truncated-inputs"


def embedding_routes(engine: EngineClient) -> APIRouter:
    router = APIRouter()

    def answer(body: Body, ignored: list[str]) -> Response:
        order = prepare(body, engine, engine.require_catalog().model(body.model))
        return _OrderResponse(order, ignored_fields_header(ignored))

    for path, kind in BODIES.items():
        router.add_route(path, body_endpoint(engine, partial(read_fields, kind=kind), answer), ["POST"])
    return router


class _OrderResponse(Response):
    """Runs the order while the client stays."""

    def __init__(self, order: Order, headers: dict[str, str]) -> None:
        self._order, self._extra_headers = order, headers
        self.status_code, self.background = 200, None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        pass_to_engine(scope)
        trace_of(scope).own_id, run, started = self._order.id, self._order.run, time.monotonic()
        answer, watcher = asyncio.create_task(self._answer(scope)), asyncio.create_task(until_disconnect(receive))
        try:
            await asyncio.wait([answer, watcher], return_when=asyncio.FIRST_COMPLETED)
            if answer.done():
                await answer.result()(scope, receive, send)
        finally:
            answer.cancel()
            watcher.cancel()
            log_end(
                scope,
                started,
                "{inputs} inputs ({truncated} truncated) and {prompt_tokens} prompt tokens ({cached_tokens} cached)",
                is_whole=run.done == len(run.vectors),
                inputs=len(run.vectors),
                truncated=run.truncated,
                prompt_tokens=run.prompt_tokens,
                cached_tokens=run.cached_tokens,
            )

    async def _answer(self, scope: Scope) -> Response:
        run = self._order.run
        try:
            await run.run()
        except ApiError as error:
            return error_response(error, scope)
        headers = self._extra_headers | ({TRUNCATED_HEADER: str(run.truncated)} if run.truncated else {})
        return await self._order.word(lambda reply: json_response(reply, 200, headers))
