"""From a reply's pieces to an assistant message, whole or in a stream's deltas."""

import contextlib

import msgspec

from cypris.bodies.decoding import Json
from cypris.calls.pieces import Answer, Arguments, Call, CallStart, Piece, Reasoning, gather
from cypris.openai.messages import CUSTOM_ARGUMENT
from cypris.openai.schema import ChatBody
from cypris.openai.tools import custom_names, is_legacy


class Assistant:
    def __init__(self, body: ChatBody) -> None:
        self._legacy, self._custom = is_legacy(body), custom_names(body)
        self._shows_reasoning = body.include_reasoning
        self._held: dict[int, tuple[int, list[str]]] = {}  # By choice: a custom call, whose input is sent at its end.
        self.finish_reason = "function_call" if self._legacy else "tool_calls"

    def whole(self, pieces: list[Piece]) -> Json:
        reply = gather(pieces)
        return self._message(reply.answer, reply.reasoning, list(map(self._call, reply.calls)))

    def delta(self, choice: int, pieces: list[Piece], *, is_last: bool) -> Json:
        answer, reasoning, calls = "", "", dict[int, Json]()
        for piece in pieces:
            if not isinstance(piece, Arguments):
                self._release(choice, calls)
            match piece:
                case Reasoning(text):
                    reasoning += text
                case Answer(text):
                    answer += text
                case CallStart(index, call_id, name):
                    calls[index] = self._call(Call(call_id, name))
                    if name in self._custom:
                        self._held[choice] = index, []
                case Arguments(_, text) if choice in self._held:
                    self._held[choice][1].append(text)
                case Arguments(index, text):
                    calls.setdefault(index, {"function": {"arguments": ""}})["function"]["arguments"] += text
        if is_last:
            self._release(choice, calls)
        message = self._message(answer, reasoning, [{"index": index} | call for index, call in calls.items()])
        return {name: value for name, value in message.items() if value}

    def _release(self, choice: int, calls: dict[int, Json]) -> None:
        if choice in self._held:
            index, parts = self._held.pop(choice)
            calls.setdefault(index, {"custom": {}})["custom"]["input"] = _custom_input("".join(parts))

    def _message(self, answer: str, reasoning: str, calls: list[Json]) -> Json:
        message: Json = {"content": answer or (None if calls else "")}
        if reasoning and self._shows_reasoning:
            message |= {"reasoning_content": reasoning, "reasoning": reasoning}
        if calls:
            message |= {"function_call": calls[0].get("function")} if self._legacy else {"tool_calls": calls}
        return message

    def _call(self, call: Call) -> Json:
        if call.name in self._custom:
            return {
                "id": call.id,
                "type": "custom",
                "custom": {"name": call.name, "input": _custom_input(call.arguments)},
            }
        return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _custom_input(arguments: str) -> str:
    with contextlib.suppress(ValueError, KeyError):
        return msgspec.json.decode(arguments, type=dict[str, str])[CUSTOM_ARGUMENT]
    return arguments
