"""The engines that a frontend is connected to, as they join, fall silent and leave."""

import asyncio
import logging
from collections.abc import Sequence
from functools import partial
from typing import Protocol

import zmq.asyncio

from cypris.replicas import discovery
from cypris.replicas.connection import Connection, Parting
from cypris.replicas.replica import Replica
from cypris_proto.engine_messages import STATUS_SECONDS, ToFrontend
from cypris_proto.launch import Endpoint

RETRY_SECONDS = 1.0
LOOK_UP_SECONDS = 3.0
TICK_SECONDS = STATUS_SECONDS
SILENT_TICKS = 10

log = logging.getLogger(__name__)


class Observer(Protocol):
    async def hear(self, replica: Replica, message: ToFrontend) -> None: ...

    def part(self, replica: Replica, parting: Parting) -> None: ...

    def doubt(self, replica: Replica) -> None: ...

    async def tick(self) -> None: ...


class Fleet:
    def __init__(self, endpoints: Sequence[Endpoint]) -> None:
        self._listed = {each: [] if discovery.is_name(each) else [each] for each in endpoints}
        self.is_over = False
        self._context = zmq.asyncio.Context()
        self._links: dict[Replica, asyncio.Task[None]] = {}
        self._departed: list[Replica] = []  # No longer listed, but a successor at another address is awaited.
        self._ended: asyncio.Queue[asyncio.Task[None]] = asyncio.Queue()

    @property
    def has_several(self) -> bool:
        return len(self._listed) > 1 or len(self._links) > 1

    @property
    def replicas(self) -> list[Replica]:
        """An engine that two addresses lead to is there once."""
        distinct: dict[object, Replica] = {}
        for replica in (*self._links, *self._departed):
            distinct.setdefault(replica.life or replica, replica)
        return list(distinct.values())

    @property
    def connected(self) -> list[Replica]:
        """In the order of their names, which all frontends agree on."""
        return sorted((each for each in self.replicas if each.life), key=lambda each: (each.name, each.life))

    async def run(self, observer: Observer) -> None:
        """Ends only with an error."""
        self._enlist(observer)
        tasks = [asyncio.create_task(self._follow(name, observer)) for name in filter(discovery.is_name, self._listed)]
        tasks.append(asyncio.create_task(self._keep_time(observer)))
        for task in tasks:
            task.add_done_callback(self._ended.put_nowait)
        try:
            while True:
                if not (ended := await self._ended.get()).cancelled():
                    ended.result()
        finally:
            for task in (tasks := [*tasks, *self._links.values()]):
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    def hang_up(self, reason: str) -> None:
        self.is_over = True
        for replica in self._links:
            replica.link.close(reason)

    def close(self) -> None:
        self._context.destroy(linger=0)

    def _enlist(self, observer: Observer) -> None:
        """An engine whose address has gone is kept while it is connected, since it may be finishing requests."""
        wanted = dict.fromkeys(each for addresses in self._listed.values() for each in addresses)
        for replica in list(self._links):
            replica.is_listed = replica.endpoint in wanted
            wanted.pop(replica.endpoint, None)
            if not (replica.is_listed or replica.life):
                self._links.pop(replica).cancel()
                self._departed.append(replica)
        for replica in map(Replica, wanted):
            self._links[replica] = asyncio.create_task(self._keep_connected(replica, observer))
            self._links[replica].add_done_callback(self._ended.put_nowait)
        is_served = any(replica.shift for replica in self._links)
        self._departed = [replica for replica in self._departed if replica.is_awaited and not is_served]

    async def _follow(self, name: Endpoint, observer: Observer) -> None:
        known = None
        while True:
            self._listed[name] = found = await discovery.resolve(name)
            if found != known:
                log.info("%s has %d address(es).", name.address, len(found))
            known = found
            self._enlist(observer)
            await asyncio.sleep(LOOK_UP_SECONDS)

    async def _keep_connected(self, replica: Replica, observer: Observer) -> None:
        endpoint, said = replica.endpoint, ""
        while True:
            parting = await replica.link.run(self._context, endpoint, partial(observer.hear, replica))
            if self.is_over:
                return
            if (replica.life or parting.reason != said) and not endpoint.temporary:  # Else the supervisor says it.
                log.warning("No engine at %s: %s. Trying again.", endpoint.address, parting.reason)
            observer.part(replica, parting)
            replica.link, said = Connection(), parting.reason
            await asyncio.sleep(RETRY_SECONDS)

    async def _keep_time(self, observer: Observer) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            for replica in self._links:
                if replica.life and replica.link.tick() == SILENT_TICKS:
                    observer.doubt(replica)
            await observer.tick()
