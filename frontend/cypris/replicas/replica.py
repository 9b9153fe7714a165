"""What a frontend knows of the engine at one address."""

import time
from collections.abc import Iterable
from typing import TYPE_CHECKING

from msgspec.structs import replace

from cypris.replicas.connection import Connection
from cypris.replicas.marks import KnownMarks
from cypris_proto.adapters import Adapter
from cypris_proto.engine_messages import Decree, Identity, ReleaseImage, Status, Submit, TokenRequest, Welcome
from cypris_proto.launch import Endpoint

if TYPE_CHECKING:
    from cypris.replicas.flight import Flight

KEPT_IDS = 1024
KEPT_UNLOADS = 1024

Version = tuple[str, str, str]


def version_of(adapter: Adapter) -> Version:
    """What is equal on all engines that have it. Its id is not."""
    return adapter.source.name, adapter.description.digest, adapter.text_key


def merge_decrees(known: dict[str, Decree], decrees: Iterable[Decree]) -> None:
    for decree in decrees:
        if decree.name not in known or known[decree.name].stamp < decree.stamp:
            known[decree.name] = decree
    for _, name in sorted((each.stamp, name) for name, each in known.items() if each.path is None)[:-KEPT_UNLOADS]:
        del known[name]


class Replica:
    """It lasts through the engine's restarts."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint, self.link = endpoint, Connection()
        self.name = self.life = ""  # It has a life while it is connected.
        self.is_silent = False
        self.is_listed = True  # Its address is still among its host's.
        self.shift: Shift | None = None
        self.last_shift: Shift | None = None  # If that ended in a crash,
        self.awaited_until = 0.0  # and so long as the engine may be about to come back.
        self.vacancy = ""  # Why it has no model, if it has said so.
        self.status = Status()
        self.submits = 0  # On this connection.

    @property
    def is_awaited(self) -> bool:
        return time.monotonic() < self.awaited_until

    @property
    def is_stuck(self) -> bool:
        return self.is_silent or self.status.stalled

    def meet(self, identity: Identity) -> None:
        self.name, self.life = identity.name, identity.life

    def part(self) -> None:
        self.life = self.vacancy = ""
        self.is_silent = False
        self.status, self.submits = Status(), 0


class Shift:
    """A replica's time with one set of workers, from its `Welcome` to its loss."""

    def __init__(self, replica: Replica, welcome: Welcome) -> None:
        self.replica, self.link = replica, replica.link
        self.welcome = replace(welcome, adapters=[], decrees=[])  # Those change, and are kept below.
        self.flights: dict[int, Flight] = {}  # By the id that it knows them by.
        self.on_trial: int | None = None
        self.marks = KnownMarks()
        self.images: set[bytes] = set()  # The digests of those that it holds for this frontend.
        self.adapters: dict[str, Adapter] = {}  # By name.
        self.adapter_ids: dict[Version, int] = {}  # Also of the last that have gone, which it keeps for a while.
        self.decrees = {decree.name: decree for decree in welcome.decrees}
        self._others = 0  # Other frontends' requests.
        for adapter in welcome.adapters:
            self.add_adapter(adapter)

    @property
    def load(self) -> int:
        return self._others + len(self.flights)

    @property
    def queue(self) -> int:
        """The requests that wait there, or will when they arrive."""
        status = self.replica.status
        return status.waiting + max(0, self._on_their_way() - (0 if status.waiting else self._free_rows()))

    @property
    def is_full(self) -> bool:
        return self.queue >= self.welcome.most_waiting

    def take_status(self, status: Status) -> None:
        self._others = max(0, status.running + status.waiting - len(self.flights) + self._on_their_way())
        self.marks.add(status.marks)

    def submit(self, spec: TokenRequest, flight: "Flight") -> None:
        self.flights[spec.id] = flight
        self.replica.submits += 1
        self.marks.add(spec.marks)
        self.link.send(Submit(spec))

    def release_image(self, digest: bytes) -> None:
        if digest in self.images:
            self.images.remove(digest)
            self.link.send(ReleaseImage(digest))

    def serves(self, adapter: Adapter) -> bool:
        own = self.adapters.get(adapter.source.name)
        return own is not None and version_of(own) == version_of(adapter)

    def add_adapter(self, adapter: Adapter) -> None:
        if twin := next((other for other in self.adapters.values() if other.text_key == adapter.text_key), None):
            # Equal texts are held once: a tokenizer's definition has megabytes.
            adapter = replace(adapter, description=replace(adapter.description, text=twin.description.text))
        self.adapters[adapter.source.name] = adapter
        self.adapter_ids[version_of(adapter)] = adapter.id
        if len(self.adapter_ids) > len(self.adapters) + KEPT_IDS:
            served = set(map(version_of, self.adapters.values()))
            del self.adapter_ids[next(version for version in self.adapter_ids if version not in served)]

    def remove_adapter(self, adapter_id: int) -> None:
        self.adapters = {name: adapter for name, adapter in self.adapters.items() if adapter.id != adapter_id}

    def take_decree(self, decree: Decree) -> None:
        merge_decrees(self.decrees, [decree])

    def _on_their_way(self) -> int:
        return min(self.replica.submits - self.replica.status.submits, len(self.flights))

    def _free_rows(self) -> int:
        return max(0, self.welcome.rows - self.replica.status.running)
