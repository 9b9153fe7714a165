"""One API key's stored responses, which the cores keep as lines of JSON: an item to a line."""

import secrets

import msgspec
from starlette.types import Scope

from cypris.bodies.decoding import Json
from cypris.engine_client import EngineClient
from cypris.errors import ApiError, BadRequestError
from cypris.http.auth import private_name
from cypris.offload import offload
from cypris_proto.engine_messages import StoreDelete, StoredPart, StorePut, StoreQuery

MOST_REFERENCES = 4096
LIFE = slice(5, 13)  # Where a response's id names the life of the engine that keeps it.
_GONE = "it was not stored, or is gone through deletion, a full store or a restart"

_lines = msgspec.json.Encoder().encode_lines
_parse_lines = msgspec.json.Decoder(Json).decode_lines


def item_id(kind: str, response_id: str, index: int) -> str:
    """It tells where a reference finds the item."""
    return f"{kind}_{response_id.removeprefix('resp_')}_{index}"


class Store:
    def __init__(self, engine: EngineClient, scope: Scope) -> None:
        self._records, self._scope = engine.records, scope

    def new_id(self, after: str | None) -> str:
        """A conversation stays with one engine, where its turns share their history."""
        return f"resp_{self._records.keeper((after or '')[LIFE])}{secrets.token_hex(16)}"

    async def get(self, response_id: str) -> Json:
        if not (lines := await self.read(response_id, "labelled answer")):
            raise _no_such_response(response_id)
        response, *output = await _items(lines)
        return response | {"output": output}

    async def delete(self, response_id: str) -> None:
        if not await self._records.delete(StoreDelete(self._key(response_id)), response_id[LIFE]):
            raise _no_such_response(response_id)

    async def read(self, response_id: str, part: StoredPart) -> bytes:
        return await self._records.find(StoreQuery(self._key(response_id), part), response_id[LIFE])

    async def put(self, response: Json, after: str | None, question: bytes) -> bool:
        """False if the response that it comes `after` is gone, or with another engine."""
        label, answer = _lines([response | {"output": None}]), _lines(response["output"])
        put = StorePut(self._key(response["id"]), self._key(after) if after else b"", label, question, answer)
        return await self._records.put(put, response["id"][LIFE])

    def _key(self, response_id: str) -> bytes:
        return private_name(self._scope, response_id)


class Conversation:
    """What one request continues, and what it adds."""

    def __init__(self, store: Store, previous: str | None, size: int, most: int) -> None:
        self.size = size  # In bytes, of the body and of all that has been read for it.
        self.response_id, self._most = store.new_id(previous), most
        self.earlier: list[Json] = []
        self.items: list[Json] = []
        self._store, self._previous, self._history = store, previous, b""
        self._answers: dict[str, dict[str, Json]] = {}  # By response and item.

    async def load(self, items: list[Json]) -> None:
        if self._previous:
            self._history = await self._read(self._previous, "history", "previous_response_id")
            if not self._history:
                problem = f"{self._previous[:200]!r} was not found: {_GONE}; send the whole conversation as input"
                raise BadRequestError("previous_response_id", problem, "previous_response_not_found")
            self.earlier = await _items(self._history)
        self.items = items.copy()
        references = await offload(self.size, lambda: [at for at, item in enumerate(items) if _is_reference(item)])
        if len(references) > MOST_REFERENCES:
            raise BadRequestError("input", f"it may have at most {MOST_REFERENCES} references")
        referred: set[str] = set()
        for index in references:
            if (wanted := str(items[index].get("id"))) in referred:
                raise BadRequestError(f"input[{index}].id", "an earlier reference names the same item")
            referred.add(wanted)
            self.items[index] = await self._find(wanted, f"input[{index}].id")

    async def save(self, response: Json) -> None:
        question = await offload(self.size, lambda: _lines(self.items))
        if not await self._store.put(response, self._previous, question):
            await self._store.put(response, None, self._history + question)

    async def _find(self, wanted: str, field: str) -> Json:
        response_id = "resp_" + wanted.partition("_")[2].partition("_")[0]
        if response_id not in self._answers:
            output = await _items(await self._read(response_id, "answer", field))
            self._answers[response_id] = {item["id"]: item for item in output}
        if wanted not in self._answers[response_id]:
            raise ApiError(404, f"{field}: no response has the output item {wanted[:200]!r}: {_GONE}", field=field)
        return self._answers[response_id][wanted]

    async def _read(self, response_id: str, part: StoredPart, field: str) -> bytes:
        lines = await self._store.read(response_id, part)
        self.size += len(lines)
        if self.size > self._most:
            raise BadRequestError(field, f"the body and the stored items that it names exceed {self._most} bytes")
        return lines


async def _items(lines: bytes) -> list[Json]:
    return await offload(len(lines), lambda: _parse_lines(lines))


def _is_reference(item: Json) -> bool:
    return item.get("type") == "item_reference" or (not item.get("type") and "id" in item and "role" not in item)


def _no_such_response(response_id: str) -> ApiError:
    return ApiError(404, f"there is no response {response_id[:200]!r}: {_GONE}")
