"""Kobold's clients choose a soft prompt once, for all that follows. Each core keeps the choice of each API key."""

import contextlib
import time

from starlette.types import Scope

from cypris.bodies.decoding import Json
from cypris.catalog import Catalog
from cypris.engine_client import EngineClient
from cypris.errors import BadRequestError, EngineDownError
from cypris.http.auth import private_name
from cypris.served_model import ServedModel
from cypris_proto.engine_messages import StorePut, StoreQuery

NAME_PREFIX = "aphrodite/"  # Of the name that /api/v1/model tells.
STAMP_BYTES = 8  # They lead a stored choice, so that the greatest is the latest.


def soft_prompts(catalog: Catalog) -> list[str]:
    return [name for name, adapter in catalog.adapters.items() if adapter.source.kind == "soft prompt"]


async def read_choice(engine: EngineClient, scope: Scope) -> str:
    """Empty for none."""
    if not engine.require_catalog().takes_adapters:
        return ""
    return (await _latest(engine, _key(scope)))[STAMP_BYTES:].decode()


async def choose(engine: EngineClient, scope: Scope, name: str) -> None:
    if name and name not in soft_prompts(engine.require_catalog()):
        raise BadRequestError("value", f"there is no soft prompt {name[:200]!r}; see /api/v1/config/soft_prompts_list")
    stamp = max(time.time_ns(), int.from_bytes((await _latest(engine, _key(scope)))[:STAMP_BYTES]) + 1)
    await engine.records.ask_all(_put(_key(scope), stamp.to_bytes(STAMP_BYTES) + name.encode()))


def take_model(catalog: Catalog, fields: Json, choice: str) -> ServedModel:
    """Where there may be adapters, the field `model` is taken out, and beats the choice. Elsewhere it is ignored."""
    if catalog.takes_adapters and (name := fields.pop("model", "")):
        if not isinstance(name, str):
            raise BadRequestError("model", "it must be a string")
        return catalog.model(name if name in catalog.names else name.removeprefix(NAME_PREFIX))
    if choice and choice not in soft_prompts(catalog):
        problem = (
            f"the soft prompt {choice!r} has been unloaded; choose another, or none, at /api/v1/config/soft_prompt"
        )
        raise BadRequestError(None, problem)
    return catalog.model(choice)


async def _latest(engine: EngineClient, key: bytes) -> bytes:
    """Replicas that have joined or restarted are given it."""
    choices = await engine.records.ask_all(StoreQuery(key, "answer"))
    latest = max(choices.values())
    for life in (life for life, choice in choices.items() if choice != latest):
        with contextlib.suppress(EngineDownError):
            await engine.records.ask(_put(key, latest), life)
    return latest


def _put(key: bytes, choice: bytes) -> StorePut:
    return StorePut(key, after=b"", label=b"", question=b"", answer=choice)


def _key(scope: Scope) -> bytes:
    """No response's id gives it, so the routes of stored responses cannot reach it."""
    return private_name(scope, "soft prompt")[:-1]
