"""Questions about what the cores keep: metrics, notes and stored things. None of them needs a model."""

import asyncio
import random
import time

from cypris.errors import EngineDownError
from cypris.replicas import exposition
from cypris.replicas.fleet import Fleet
from cypris.replicas.offer import Offer
from cypris.replicas.replica import Replica
from cypris_proto.engine_messages import MetricsQuery, Query, StoreDelete, StorePut

STRAGGLER_SECONDS = 2.0  # How long the others are waited for, once one engine has answered.
RETRY_SECONDS = 0.2


class Records:
    """Engines are named by their lives here."""

    def __init__(self, fleet: Fleet, offer: Offer, recovery_seconds: float) -> None:
        self._fleet, self._offer, self._recovery_seconds = fleet, offer, recovery_seconds

    def answering(self) -> list[Replica]:
        """Raises if there is none."""
        if self._fleet.is_over or not (replicas := [each for each in self._fleet.connected if not each.is_silent]):
            raise EngineDownError(self._offer.cause)
        return replicas

    def keeper(self, wished: str = "") -> str:
        """The engine to store something at."""
        lives = {each.life: each.status.draining or not each.is_listed for each in self.answering()}
        staying = [life for life, is_leaving in lives.items() if not is_leaving] or list(lives)
        return wished if wished in staying else random.choice(staying)

    async def ask_all(self, query: Query, but: str = "") -> dict[str, bytes]:
        """By engine. Those that fail or are slow are left out, and it raises if that leaves none."""
        replicas = [each for each in self.answering() if each.life != but]
        if len(replicas) <= 1:
            return {each.life: await each.link.ask(query) for each in replicas}
        asks = {each.life: asyncio.create_task(each.link.ask(query)) for each in replicas}
        try:
            pending = set(asks.values())
            while pending and not any(ask.done() and not ask.exception() for ask in asks.values()):
                _, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            await asyncio.wait(asks.values(), timeout=STRAGGLER_SECONDS)
            answers = {life: ask.result() for life, ask in asks.items() if ask.done() and not ask.exception()}
            return answers or {life: ask.result() for life, ask in asks.items()}
        finally:
            for ask in asks.values():
                ask.cancel()

    async def ask(self, query: Query, life: str) -> bytes:
        """Nothing if that engine is gone."""
        replica = next((each for each in self._fleet.connected if each.life == life), None)
        if replica and replica.is_silent:
            raise EngineDownError(f"engine {replica.name} has fallen silent")
        return await replica.link.ask(query) if replica else b""

    async def find(self, query: Query, life: str) -> bytes:
        """It is with that engine, unless that was away when it was stored."""
        failure = None
        try:
            if found := await self.ask(query, life):
                return found
        except EngineDownError as error:
            failure = error
        if not (found := max((await self.ask_all(query, but=life)).values(), default=b"")) and failure:
            raise failure
        return found

    async def delete(self, deletion: StoreDelete, life: str) -> bool:
        """Wherever it is. It raises if that engine is silent, since it would be back with it."""
        was_there = await self.ask(deletion, life)
        return any((await self.ask_all(deletion, but=life)).values()) or bool(was_there)

    async def put(self, put: StorePut, life: str) -> bool:
        """With that engine, or else another. It waits for one as a request does. False if what it continues is gone."""
        deadline = time.monotonic() + self._recovery_seconds
        while True:
            try:
                return bool(await self.ask(put, self.keeper(life)))
            except EngineDownError:
                if time.monotonic() >= deadline or not self._offer.catalog:
                    raise
            await asyncio.sleep(RETRY_SECONDS)

    async def metrics(self) -> bytes:
        labels = {replica.life: label for replica, label in exposition.labels_of(self._fleet.connected).items()}
        has_several, pages = self._fleet.has_several, await self.ask_all(MetricsQuery())
        if not has_several:
            return b"".join(pages.values())
        return exposition.merge({labels[life]: page for life, page in pages.items()})
