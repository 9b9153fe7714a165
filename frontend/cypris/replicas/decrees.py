"""What operators have done with adapters on any replica, and the bringing of it to all the others."""

import asyncio
import logging

from cypris.errors import EngineDownError
from cypris.replicas.replica import Shift, merge_decrees
from cypris_proto.adapters import Adapter
from cypris_proto.engine_messages import Adopt, Decree

BUSY_SECONDS = 1.0
MOST_TRIES = 600

log = logging.getLogger(__name__)


class Decrees:
    """Those of one model. A shift is asked once for each, so one that fails is tried again only after a restart."""

    def __init__(self, fingerprint: str) -> None:
        self.fingerprint = fingerprint
        self._latest: dict[str, Decree] = {}  # By name.
        self._adoptions: dict[Shift, dict[Decree, asyncio.Task[str | None]]] = {}  # Each ends with its fault.

    def is_behind(self, shift: Shift, name: str) -> bool:
        decree = self._latest.get(name)
        return decree is not None and (name not in shift.decrees or shift.decrees[name].stamp < decree.stamp)

    def is_loading(self, shift: Shift, name: str) -> bool:
        adoption = self._adoption(shift, name)
        return bool(adoption and not adoption.done() and self._latest[name].path)

    def will_serve(self, lost: Shift, adapter: Adapter) -> bool:
        """Once its engine is back, and has caught up."""
        name = adapter.source.name
        return self._latest[name].path == adapter.source.path if self.is_behind(lost, name) else lost.serves(adapter)

    def spread(self, shifts: list[Shift]) -> list[asyncio.Task[str | None]]:
        """Brings those up to date, and gives up on all others. Returns the adoptions that it began."""
        merge_decrees(self._latest, (decree for shift in shifts for decree in shift.decrees.values()))
        earlier, begun, self._adoptions = self._adoptions, [], {}
        in_order = sorted(self._latest.values(), key=lambda decree: decree.path is not None)  # Unloads make room.
        for shift in shifts:
            adoptions = self._adoptions[shift] = {}
            for decree in in_order:
                if adoption := earlier.get(shift, {}).pop(decree, None):
                    adoptions[decree] = adoption
                elif self.is_behind(shift, decree.name):
                    adoptions[decree] = asyncio.create_task(_adopt(shift, decree))
                    begun.append(adoptions[decree])
        for outdated in earlier.values():
            for adoption in outdated.values():
                adoption.cancel()
        return begun

    async def faults(self, name: str) -> dict[str, str]:
        """Waits for the name's adoptions. By replica, why it failed. One that is lost or stuck catches up later."""
        adoptions = {shift: adoption for shift in self._adoptions if (adoption := self._adoption(shift, name))}
        while awaited := [each for shift, each in adoptions.items() if not (each.done() or shift.replica.is_stuck)]:
            await asyncio.wait(awaited, timeout=BUSY_SECONDS)
        faults = {shift: each.result() for shift, each in adoptions.items() if each.done() and not each.cancelled()}
        return {shift.replica.name: fault for shift, fault in faults.items() if fault and self.is_behind(shift, name)}

    def _adoption(self, shift: Shift, name: str) -> asyncio.Task[str | None] | None:
        return self._adoptions.get(shift, {}).get(self._latest[name]) if name in self._latest else None


async def _adopt(shift: Shift, decree: Decree) -> str | None:
    try:
        for _ in range(MOST_TRIES):
            done = await shift.link.administer(Adopt(decree))
            if done.cause != "busy":
                break
            await asyncio.sleep(BUSY_SECONDS)
    except EngineDownError:
        return None
    if done.fault:
        log.warning("Engine %s stays without the change to %r: %s", shift.replica.name, decree.name, done.fault)
    else:
        shift.take_decree(decree)
    return done.fault
