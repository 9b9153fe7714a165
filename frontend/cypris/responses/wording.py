"""From deltas to a response and its events."""

import itertools
import time
from collections.abc import AsyncIterator, Iterable, Iterator

from starlette.types import Scope

from cypris.bodies.decoding import Json
from cypris.calls.pieces import Answer, CallStart, Reasoning
from cypris.errors import ApiError
from cypris.generation import Delta, Generation
from cypris.http.generating import NamedEventsResponse
from cypris.http.replies import error_object
from cypris.responses.schema import ResponsesBody
from cypris.responses.store import Conversation, item_id
from cypris.responses.tools import InputReader, Toolbox
from cypris.translation.blocks import Block, BlockWording
from cypris.translation.packing import pack

_ECHOED = """
    instructions max_output_tokens metadata parallel_tool_calls previous_response_id prompt_cache_key reasoning store
    tool_choice tools truncation user
"""
# By the type of item: what its events are named after, and their field for the whole text.
_STREAMED = {
    "reasoning": ("reasoning_text", "text"),
    "message": ("output_text", "text"),
    "function_call": ("function_call_arguments", "arguments"),
    "custom_tool_call": ("custom_tool_call_input", "input"),
}


class ResponseWording(BlockWording):
    def __init__(
        self, body: ResponsesBody, generation: Generation, model_name: str, toolbox: Toolbox, response_id: str
    ) -> None:
        super().__init__()
        self.id = response_id
        self._generation, self._toolbox = generation, toolbox
        self._packs_reasoning = "reasoning.encrypted_content" in body.include
        self._output: list[Json] = []
        self._item: Json = {}  # The open one, as it was announced.
        self._input = InputReader()
        self._head = {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": model_name,
            **{name: getattr(body, name) for name in _ECHOED.split()},
            "background": False,
            "text": {"format": body.text.format or {"type": "text"}},
            "temperature": generation.request.sampling.temperature,
            "top_p": generation.request.sampling.top_p,
            "error": None,
            "incomplete_details": None,
        }

    def reply(self) -> Json:
        if self.last and self.last.finish == "stop":
            return self._response("completed")
        return self._response("incomplete") | {"incomplete_details": {"reason": "max_output_tokens"}}

    def closing_chunks(self) -> Iterator[Json]:
        response = self.reply()
        yield {"type": f"response.{response['status']}", "response": response}

    def failure_chunks(self, error: ApiError) -> Iterator[Json]:
        """The API's reference has the error's fields at the top of the event, and its SDKs look for them nested."""
        nested = error_object(error)
        yield {**nested["error"], **nested, "type": "error"}
        cause = {"code": "server_error" if error.status >= 500 else "invalid_prompt", "message": str(error)}
        yield {"type": "response.failed", "response": self._response("failed") | {"error": cause}}

    def _opening(self) -> Iterator[Json]:
        response: Json = self._head | {"status": "in_progress", "output": [], "usage": None}
        yield {"type": "response.created", "response": response}
        yield {"type": "response.in_progress", "response": response}

    def _opened(self, block: Block) -> Iterator[Json]:
        self._item, self._input = self._new_item(block) | {"status": "in_progress"}, InputReader()
        yield {"type": "response.output_item.added", "output_index": block.index, "item": self._item}
        if "content" in self._item:
            yield self._event(block, "content_part.added", part=self._part(""))

    def _grown(self, block: Block, text: str) -> Iterator[Json]:
        if text := self._input.push(text) if "input" in self._item else text:
            yield self._text_event(block, "delta", delta=text)

    def _closed(self, block: Block) -> Iterator[Json]:
        text = self._input.text if "input" in self._item else block.text
        item = self._item | {"status": "completed" if block.complete else "incomplete"}
        _, field = _STREAMED[item["type"]]
        yield self._text_event(block, "done", **{field: text})
        if "content" in item:
            item["content"] = [self._part(text)]
            yield self._event(block, "content_part.done", part=self._part(text))
        else:
            item[field] = text
        if item["type"] == "reasoning" and self._packs_reasoning:
            item["encrypted_content"] = pack(text)
        self._output.append(item)
        yield {"type": "response.output_item.done", "output_index": block.index, "item": item}

    def _new_item(self, block: Block) -> Json:
        match block.first:
            case Reasoning():
                return {"type": "reasoning", "id": item_id("rs", self.id, block.index), "summary": [], "content": []}
            case Answer():
                message_id = item_id("msg", self.id, block.index)
                return {"type": "message", "id": message_id, "role": "assistant", "content": []}
            case CallStart(_, call_id, name):
                tool = self._toolbox[name]
                kind, prefix = ("custom_tool_call", "ctc") if tool.custom else ("function_call", "fc")
                names = {"name": tool.name} | ({"namespace": tool.namespace} if tool.namespace else {})
                ids = {"id": item_id(prefix, self.id, block.index), "call_id": call_id}
                return {"type": kind, **ids, **names, _STREAMED[kind][1]: ""}

    def _part(self, text: str) -> Json:
        if self._item["type"] == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}

    def _text_event(self, block: Block, stage: str, **fields: object) -> Json:
        name, _ = _STREAMED[self._item["type"]]
        event = self._event(block, f"{name}.{stage}", **fields)
        return event | {"logprobs": []} if name == "output_text" else event

    def _event(self, block: Block, name: str, **fields: object) -> Json:
        event = {"type": f"response.{name}", "item_id": self._item["id"], "output_index": block.index, **fields}
        return event | {"content_index": 0} if "content" in self._item else event

    def _response(self, status: str) -> Json:
        generation = self._generation
        usage = {
            "input_tokens": generation.prompt_tokens,
            "input_tokens_details": {"cached_tokens": generation.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": generation.output_tokens,
            "output_tokens_details": {"reasoning_tokens": generation.reasoning_tokens},
            "total_tokens": generation.prompt_tokens + generation.output_tokens,
        }
        return self._head | {"status": status, "output": self._output, "usage": usage}


class StoringResponse(NamedEventsResponse):
    """With a `conversation`, the response is stored before its end is sent, so that any frontend can continue it."""

    def __init__(
        self,
        generation: Generation,
        wording: ResponseWording,
        headers: dict[str, str],
        conversation: Conversation | None,
        *,
        stream: bool,
    ) -> None:
        super().__init__(generation, wording, headers, stream=stream)
        self._response, self._conversation = wording, conversation
        self._numbers = itertools.count()

    async def _batches(self) -> AsyncIterator[list[Delta]]:
        yield []  # The opening events wait for no token.
        async for deltas in self._generation:
            yield deltas

    async def _before_the_end(self) -> None:
        if self._conversation and self._response.last:
            await self._conversation.save(self._response.reply())

    def _events(self, chunks: Iterable[Json]) -> bytes:
        return super()._events(chunk | {"sequence_number": next(self._numbers)} for chunk in chunks)

    def _failure(self, error: ApiError, scope: Scope) -> bytes:
        return self._events(self._response.failure_chunks(error))
