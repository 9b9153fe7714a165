"""The requests that have crashed an engine while they ran alone. For a while, the same ones are refused at once."""

import hashlib
import time

import msgspec
from msgspec.structs import replace

from cypris.errors import ApiError
from cypris.replicas.flight import Flight
from cypris.replicas.replica import version_of

KEPT_SECONDS = 600
MOST_KEPT = 256


def verdict() -> ApiError:
    """Clients retry a 5xx by themselves."""
    problem = "this request crashed the engine repeatedly, at last while it ran alone; do not send it again unchanged"
    return ApiError(400, problem, code="request_crashed_engine")


class Killers:
    def __init__(self) -> None:
        self._until: dict[tuple[int, bytes], float] = {}  # By length and digest, oldest first.
        self._lengths: set[int] = set()  # They spare nearly all requests a digest.

    def add(self, flight: Flight) -> None:
        self._until.pop(key := _key(flight), None)
        self._until[key] = time.monotonic() + KEPT_SECONDS
        self._until = dict(list(self._until.items())[-MOST_KEPT:])
        self._lengths = {length for length, _ in self._until}

    def __contains__(self, flight: Flight) -> bool:
        return len(flight.spec.tokens) in self._lengths and time.monotonic() < self._until.get(_key(flight), 0)


def _key(flight: Flight) -> tuple[int, bytes]:
    """Without the seed, which a retry draws anew."""
    spec, adapter = flight.spec, flight.party.model.adapter
    plain = replace(spec, id=0, series=0, sampling=replace(spec.sampling, seed=0))
    return len(spec.tokens), hashlib.sha256(msgspec.msgpack.encode((plain, adapter and version_of(adapter)))).digest()
