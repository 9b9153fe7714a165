"""Makes the changes to adapters that operators ask for, here or on another replica, and tells the frontends."""

import logging
import time

from cypris_engine.adapters.decrees import Decrees
from cypris_engine.adapters.registry import AdapterRegistry, Load
from cypris_engine.frontends.connections import Asker, ChangeError, Frontends
from cypris_proto import engine_messages as messages
from cypris_proto.adapters import AdapterSource
from cypris_proto.engine_messages import Decree

AdapterChange = messages.LoadAdapter | messages.UnloadAdapter | messages.Adopt

log = logging.getLogger(__name__)


class AdapterChanges:
    def __init__(self, registry: AdapterRegistry, decrees: Decrees, frontends: Frontends) -> None:
        self._registry, self._decrees, self._frontends = registry, decrees, frontends
        decrees.forget_loads_beyond(registry.served)

    def make(self, asker: Asker, change: AdapterChange) -> None:
        try:
            if isinstance(change, messages.Adopt):
                self._adopt(asker, change.decree)
            elif isinstance(change, messages.LoadAdapter):
                self._registry.load(change, asker)
            else:
                self._unload(asker, change)
        except ChangeError as error:
            self._frontends.conclude(asker, error)

    def conclude(self, load: Load) -> None:
        error = ChangeError(load.fault) if load.fault else None
        if load.adapter:
            source = load.source
            self._frontends.broadcast(messages.AdapterAdded(load.adapter))
            self._publish(load.decree or self._decrees.mint(source.kind, source.name, source.path))
        elif load.decree:
            log.warning("An adapter that was loaded elsewhere, or before a restart, is left out: %s", error)
        if load.asker:
            self._frontends.conclude(load.asker, error)
        for asker, decree in load.followers:
            if decree == load.decree:
                self._frontends.conclude(asker, error)
            else:
                self.make(asker, messages.Adopt(decree))

    def give_up(self, error: ChangeError) -> None:
        for load in self._registry.loads.values():
            for asker in filter(None, [load.asker, *(asker for asker, _ in load.followers)]):
                self._frontends.conclude(asker, error)

    def _adopt(self, asker: Asker, decree: Decree) -> None:
        if not self._decrees.is_news(decree):
            self._frontends.conclude(asker)
        elif load := self._registry.loads.get(decree.name):
            load.followers.append((asker, decree))
        elif decree.path is not None:
            source = AdapterSource(decree.kind, decree.name, decree.path)
            self._registry.load(messages.LoadAdapter(source, replace=True), asker).decree = decree
        else:
            if served := self._registry.served.get(decree.name):  # Of either kind, and even from the command line.
                self._retire(messages.UnloadAdapter(served.source.kind, decree.name))
            self._publish(decree)
            self._frontends.conclude(asker)

    def _unload(self, asker: Asker, change: messages.UnloadAdapter) -> None:
        called_off = self._retire(change)
        if change.name not in self._registry.served:  # Else only a replacement of the other kind was called off.
            self._publish(self._decrees.mint(change.kind, change.name, None))
        if called_off:
            self.conclude(called_off)
        self._frontends.conclude(asker)

    def _retire(self, change: messages.UnloadAdapter) -> Load | None:
        adapter, load = self._registry.unload(change, time.monotonic())
        if adapter:
            self._frontends.broadcast(messages.AdapterRemoved(adapter.id))
        return load

    def _publish(self, decree: Decree) -> None:
        self._decrees.record(decree)
        self._frontends.broadcast(messages.Decreed(decree))
