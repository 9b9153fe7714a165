"""A frontend's engines, as one. Open requests outlive the loss of an engine: they move to another, or wait for it."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Literal

from cypris.catalog import Catalog
from cypris.errors import EngineDownError, OverloadedError
from cypris.images.loader import ImageLoader
from cypris.replicas.changes import change_adapter, change_model
from cypris.replicas.dispatcher import Dispatcher
from cypris.replicas.fleet import Fleet
from cypris.replicas.flight import Party
from cypris.replicas.notes import Notes
from cypris.replicas.offer import Offer
from cypris.replicas.records import Records
from cypris.replicas.steward import Steward
from cypris.served_model import ServedModel
from cypris_proto import engine_messages as messages
from cypris_proto.launch import Endpoint

LONGEST_RETRY_SECONDS = 30

Change = messages.LoadAdapter | messages.UnloadAdapter | messages.LoadModel | messages.UnloadModel


class EngineClient:
    """Any thread may call `require_catalog`, `require_model` and `new_id`. The rest is for the event loop."""

    def __init__(
        self, endpoints: Sequence[Endpoint], media_domains: Iterable[str] = (), recovery_seconds: float = 600
    ) -> None:
        self._fleet, self._offer = Fleet(endpoints), Offer(media_domains, recovery_seconds)
        self._dispatcher, self._notes = Dispatcher(self._offer, recovery_seconds), Notes(self._fleet)
        self._steward = Steward(self._fleet, self._offer, self._dispatcher, self._notes, recovery_seconds)
        self.records = Records(self._fleet, self._offer, recovery_seconds)
        self.welcomed = self._steward.welcomed  # Set by the first engine that has a model, or says that it has none.

    async def run(self) -> None:
        await self._fleet.run(self._steward)

    def drop(self, reason: str) -> None:
        """Fail all that is open, and all that follows."""
        self._steward.end(reason)

    def close(self) -> None:
        """After `run` has ended."""
        self._fleet.close()

    @property
    def serving_engines(self) -> int:
        return len(self._offer.usable)

    def require_catalog(self) -> Catalog:
        """Raises while no engine serves a model. It is the same object until the model is given up."""
        return self._offer.require()

    def require_model(self) -> ServedModel:
        """The base model."""
        return self.require_catalog().base

    def require_ready(self) -> None:
        """Raises unless some engine serves the model and makes progress."""
        self.require_catalog()
        if all(shift.replica.status.stalled for shift in self._offer.usable):
            raise EngineDownError("the engine's workers make no progress")

    def require_room(self) -> None:
        """For a client's new request, before any of its reply is sent. Raises if all engines' queues are full."""
        self.require_catalog()
        shifts = [shift for shift in self._offer.usable if not shift.replica.status.stalled] or self._offer.usable
        if all(shift.is_full for shift in shifts):
            # A request's time is that in which the whole queue turns over, so by then about a quarter has.
            seconds = min(max(1, math.ceil(self._dispatcher.usual_seconds / 4)), LONGEST_RETRY_SECONDS)
            waiting = sum(shift.queue for shift in shifts)
            raise OverloadedError(f"the server is overloaded: {waiting} requests are waiting; try again later", seconds)

    def images(self, model: ServedModel) -> ImageLoader:
        self._require_loaded(model)
        assert self._offer.images
        return self._offer.images

    @property
    def sees_images(self) -> bool:
        return self._offer.images is not None

    def new_id(self) -> int:
        return next(self._dispatcher.ids)

    def submit(self, party: Party, spec: messages.TokenRequest) -> None:
        """Its adapter is that of the party's model. During an outage it waits with the others."""
        self._require_loaded(party.model)
        self._dispatcher.submit(party, spec)

    def abort(self, ids: list[int], reason: Literal["abort", "stop"]) -> None:
        self._dispatcher.abort(ids, reason)

    def pause(self, party: Party) -> None:
        """Its requests leave their engines, until it resumes."""
        self._dispatcher.pause(party)

    def resume(self, party: Party) -> None:
        self._dispatcher.resume(party)

    def report(self, party: Party, tally: messages.Tally) -> None:
        """To one engine, so that it counts once."""
        usable = self._offer.usable
        if shift := party.home if party.home in usable else next(iter(usable), None):
            shift.link.send(tally)

    def post_note(self, note: messages.KeyNote, interrupt: Callable[[], None]) -> None:
        """Until a note says that the generation has finished, an abort of its key calls `interrupt`."""
        self._notes.post(note, interrupt)

    def abort_key(self, key: bytes) -> None:
        for replica in self.records.answering():
            replica.link.send(messages.KeyAbort(key))

    async def read_note(self, key: bytes) -> bytes:
        return max((await self.records.ask_all(messages.KeyQuery(key))).values(), key=len)

    async def metrics(self) -> bytes:
        return await self.records.metrics()

    async def administer(self, change: Change) -> messages.AdminDone:
        """Waits as long as it takes, unless the engine goes away. By then this frontend serves what it changed."""
        if isinstance(change, messages.LoadModel | messages.UnloadModel):
            return await change_model(self.records.answering(), change)
        return await change_adapter(self.records.answering(), self._offer, change)

    def _require_loaded(self, model: ServedModel) -> None:
        if model.identity is not (self._offer.catalog or self.require_catalog()).base.identity:
            raise EngineDownError("the model was loaded anew while the request was under way")
