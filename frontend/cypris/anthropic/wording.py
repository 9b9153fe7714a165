"""From deltas to Anthropic's message and its events."""

import contextlib
import secrets
from collections.abc import Iterator

import msgspec

from cypris.bodies.decoding import Json
from cypris.calls.pieces import Answer, CallStart, Reasoning
from cypris.generation import Generation
from cypris.http.generating import NamedEventsResponse
from cypris.translation.blocks import Block, BlockWording
from cypris.translation.packing import pack


class MessageResponse(NamedEventsResponse):
    PING = b'event: ping\ndata: {"type": "ping"}\n\n'


class MessageWording(BlockWording):
    def __init__(self, generation: Generation, model_name: str, *, hide_thinking: bool) -> None:
        super().__init__()
        self.id = f"msg_{secrets.token_hex(16)}"
        self._generation, self._hide_thinking = generation, hide_thinking
        self._head = {"id": self.id, "type": "message", "role": "assistant", "model": model_name}
        self._content: list[Json] = []

    def closing_chunks(self) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def reply(self) -> Json:
        return {**self._head, "content": self._content, **self._ending(), "usage": self._usage()}

    def _opening(self) -> Iterator[Json]:
        """It waits for the first token, which tells how much of the prompt was cached."""
        usage = self._input_usage() | {"output_tokens": 0}
        message: Json = {**self._head, "content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        yield {"type": "message_start", "message": message}

    def _opened(self, block: Block) -> Iterator[Json]:
        content: Json
        match block.first:
            case Reasoning():
                content = {"type": "thinking", "thinking": "", "signature": ""}
            case Answer():
                content = {"type": "text", "text": ""}
            case CallStart(_, call_id, name):
                content = {"type": "tool_use", "id": call_id, "name": name, "input": {}}
        self._content.append(content.copy())
        yield {"type": "content_block_start", "index": block.index, "content_block": content}

    def _grown(self, block: Block, text: str) -> Iterator[Json]:
        match block.first:
            case Reasoning() if not self._hide_thinking:
                yield _delta(block, type="thinking_delta", thinking=text)
            case Answer():
                yield _delta(block, type="text_delta", text=text)
            case CallStart():
                yield _delta(block, type="input_json_delta", partial_json=text)

    def _closed(self, block: Block) -> Iterator[Json]:
        content = self._content[-1]
        match block.first:
            case Reasoning():
                shown, hidden = ("", block.text) if self._hide_thinking else (block.text, "")
                content |= {"thinking": shown, "signature": pack(hidden)}
                yield _delta(block, type="signature_delta", signature=content["signature"])
            case Answer():
                content["text"] = block.text
            case CallStart():
                with contextlib.suppress(msgspec.DecodeError, RecursionError):  # One that was cut short has no input.
                    content["input"] = msgspec.json.decode(block.text, type=Json)
        yield {"type": "content_block_stop", "index": block.index}

    def _ending(self) -> Json:
        last = self.last
        if not last or last.finish == "length":
            return {"stop_reason": "max_tokens", "stop_sequence": None}
        if last.choice.called:
            return {"stop_reason": "tool_use", "stop_sequence": None}
        if isinstance(last.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": last.stop_reason}
        return {"stop_reason": "end_turn", "stop_sequence": None}

    def _input_usage(self) -> Json:
        """The three add up to the prompt."""
        prompt, cached = self._generation.prompt_tokens, self._generation.cached_tokens
        return {"input_tokens": prompt - cached, "cache_read_input_tokens": cached, "cache_creation_input_tokens": 0}

    def _usage(self) -> Json:
        details = {"thinking_tokens": self._generation.reasoning_tokens}
        return self._input_usage() | {"output_tokens": self._generation.output_tokens, "output_tokens_details": details}


def _delta(block: Block, **delta: str) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}
