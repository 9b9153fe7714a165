"""Applies the engines' news: it decides which model is served, and what becomes of a lost engine's requests."""

import asyncio
import logging
import time

from cypris.replicas.connection import Parting
from cypris.replicas.decrees import Decrees
from cypris.replicas.dispatcher import Dispatcher
from cypris.replicas.fleet import Fleet
from cypris.replicas.notes import Notes
from cypris.replicas.offer import Offer
from cypris.replicas.replica import Replica, Shift
from cypris_proto import engine_messages as messages

SILENT = "the engine has fallen silent"
REPLACED = "the engine came back with another model"

log = logging.getLogger(__name__)


class Steward:
    def __init__(
        self, fleet: Fleet, offer: Offer, dispatcher: Dispatcher, notes: Notes, recovery_seconds: float
    ) -> None:
        self._fleet, self._offer, self._dispatcher, self._notes = fleet, offer, dispatcher, notes
        self._recovery_seconds = recovery_seconds
        self.welcomed = asyncio.Event()
        self._choosing = asyncio.Lock()

    async def hear(self, replica: Replica, message: messages.ToFrontend) -> None:
        if self._fleet.is_over:
            return
        shift = replica.shift
        if replica.is_silent:
            log.info("Engine %s answers again.", replica.name)
            replica.is_silent = False
            self._review()
        match message:
            case messages.Outputs(outputs) if shift:
                self._dispatcher.deliver(shift, outputs)
            case messages.Status():
                replica.status = message
                if shift:
                    shift.take_status(message)
            case messages.OnTrial(attempt) if shift:
                shift.on_trial = attempt
            case messages.Interrupt(note_id):
                self._notes.interrupt(note_id)
            case messages.Identity():
                replica.meet(message)
                self._notes.tell(replica)
            case messages.Welcome():
                await self._welcome(replica, message)
            case messages.Restarting(reason):
                self._lose(replica, reason, crashed=True)
            case messages.NoModel(reason):
                await self._vacate(replica, reason)
            case messages.AdapterAdded() | messages.AdapterRemoved() | messages.Decreed() if shift:
                self._take_change(shift, message)

    def part(self, replica: Replica, parting: Parting) -> None:
        replica.part()
        if not any(each.life or each.is_awaited for each in self._fleet.replicas):
            self._offer.cause = parting.reason
        self._lose(replica, parting.reason, crashed=not parting.is_deliberate)

    def doubt(self, replica: Replica) -> None:
        log.warning("Engine %s has fallen silent.", replica.name)
        replica.is_silent, self._offer.cause = True, SILENT
        if replica.shift:
            self._dispatcher.doubt(replica.shift)
        self._review()

    async def tick(self) -> None:
        offer = self._offer
        offer.has_several = self._fleet.has_several
        if offer.awaited or self._dispatcher.stranded:
            self._review(offer.overdue())
        await self._choose_model()

    def end(self, reason: str) -> None:
        self._give_up(reason)
        self._fleet.hang_up(reason)

    async def _welcome(self, replica: Replica, welcome: messages.Welcome) -> None:
        offer, was_down = self._offer, not self._offer.usable
        is_news = self.welcomed.is_set() and not replica.vacancy
        if replica.shift:
            self._lose(replica, "the model is being replaced", crashed=False)
        replica.shift = shift = Shift(replica, welcome)
        replica.last_shift, replica.awaited_until, replica.vacancy = None, 0.0, ""
        self._review(REPLACED)
        await self._choose_model()
        if offer.catalog and not offer.is_ours(shift):
            log.warning("Engine %s is not used: it has another model, %s.", replica.name, welcome.model_source)
        elif is_news:
            log.info("The engine is back." if was_down else f"Engine {replica.name} has joined.")
        self.welcomed.set()

    async def _vacate(self, replica: Replica, reason: str) -> None:
        offer = self._offer
        if offer.is_ours(replica.shift or replica.last_shift) and all(each.replica is replica for each in offer.shifts):
            self._give_up(reason)  # It is unloaded everywhere, so no engine is waited for.
            offer.decrees = Decrees("")
        replica.vacancy = reason
        self._lose(replica, reason, crashed=False)
        await self._choose_model()
        self.welcomed.set()

    def _take_change(
        self, shift: Shift, change: messages.AdapterAdded | messages.AdapterRemoved | messages.Decreed
    ) -> None:
        match change:
            case messages.AdapterAdded(adapter):
                shift.add_adapter(adapter)
            case messages.AdapterRemoved(adapter_id):
                shift.remove_adapter(adapter_id)
            case messages.Decreed(decree):
                shift.take_decree(decree)
        self._review()

    def _lose(self, replica: Replica, reason: str, *, crashed: bool) -> None:
        if self._offer.is_ours(replica.shift) or (not crashed and self._offer.is_ours(replica.last_shift)):
            self._offer.cause = reason
        if shift := replica.shift:
            replica.shift, replica.last_shift = None, shift
            replica.awaited_until = time.monotonic() + self._recovery_seconds
            self._dispatcher.lose(shift, reason, crashed=crashed)
            for digest in list(shift.images):
                shift.release_image(digest)
        if not crashed:
            replica.last_shift, replica.awaited_until = None, 0.0
        self._review()

    def _review(self, verdict: str | None = None) -> None:
        """After any change. The verdict is what requests fail with, should no engine be left to wait for."""
        offer = self._offer
        offer.has_several = self._fleet.has_several
        offer.survey(self._fleet.replicas)
        if offer.catalog and not (offer.shifts or offer.awaited):
            self._give_up(verdict or offer.cause)
            offer.survey(self._fleet.replicas)
        for adoption in offer.decrees.spread(offer.shifts):
            adoption.add_done_callback(self._after_adoption)
        offer.refresh()
        self._dispatcher.settle()

    def _after_adoption(self, adoption: asyncio.Task[str | None]) -> None:
        if not adoption.cancelled() and adoption.result():
            self._review()

    async def _choose_model(self) -> None:
        async with self._choosing:
            shifts = [replica.shift for replica in self._fleet.connected if replica.shift]
            if self._offer.catalog or self._fleet.is_over or not shifts:
                return
            model = await self._offer.take_up(shifts[0])
            if self._fleet.is_over:
                self._give_up(self._offer.cause)
            elif self.welcomed.is_set():
                model.prompts.template.prepare()
                log.info("Serving %s.", model.names[0])
            self._review()

    def _give_up(self, reason: str) -> None:
        self._dispatcher.fail_all(reason)
        self._offer.give_up(reason)
