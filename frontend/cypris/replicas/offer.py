"""What a frontend serves: one model, on the replicas that have it, and through the time that none has."""

import asyncio
import logging
from collections.abc import Iterable

from cypris.catalog import Catalog
from cypris.errors import EngineDownError, NoModelError
from cypris.images.addresses import AllowedHosts
from cypris.images.loader import ImageLoader
from cypris.replicas.decrees import Decrees
from cypris.replicas.replica import Replica, Shift, version_of
from cypris.served_model import Limits, ServedModel
from cypris_proto.adapters import Adapter

log = logging.getLogger(__name__)


class Offer:
    """The event loop changes it, and any thread may `require` it."""

    def __init__(self, media_domains: Iterable[str], recovery_seconds: float) -> None:
        self._allowed_hosts, self._recovery_seconds = AllowedHosts(media_domains), recovery_seconds
        self.catalog: Catalog | None = None
        self.images: ImageLoader | None = None  # It comes and goes with the catalog, if the model sees.
        self.decrees = Decrees("")  # They stay when the engines stop, in case the same model comes back.
        self.shifts: list[Shift] = []  # That have the model.
        self.usable: list[Shift] = []  # Those of them that are not silent.
        self.awaited: list[Replica] = []
        self.has_several = False  # Addresses, whether or not an engine is at each.
        self.cause = "the engine has not answered yet"  # Of the latest loss.
        self._vacancy = ""

    def require(self) -> Catalog:
        if (catalog := self.catalog) and self.usable:
            return catalog
        raise NoModelError(vacancy) if (vacancy := self._vacancy) else EngineDownError(self.cause)

    def overdue(self) -> str:
        return f"{self.cause}, and no engine took over within {self._recovery_seconds:g} s (--recovery-timeout)"

    def is_ours(self, shift: Shift | None) -> bool:
        return bool(self.catalog and shift and shift.welcome.fingerprint == self.decrees.fingerprint)

    def survey(self, replicas: list[Replica]) -> None:
        """They are distinct engines."""
        self.shifts = [replica.shift for replica in replicas if replica.shift and self.is_ours(replica.shift)]
        self.usable = [shift for shift in self.shifts if not shift.replica.is_silent]
        self.awaited = [replica for replica in replicas if replica.is_awaited and self.is_ours(replica.last_shift)]
        self._vacancy = "" if self.catalog else next((replica.vacancy for replica in replicas if replica.vacancy), "")

    async def take_up(self, shift: Shift) -> ServedModel:
        """Serve its model."""
        catalog = await asyncio.to_thread(Catalog, shift.welcome)
        if shift.welcome.fingerprint != self.decrees.fingerprint:
            self.decrees = Decrees(shift.welcome.fingerprint)
        if interface := shift.welcome.abilities.images:
            self.images = ImageLoader(interface, self._allowed_hosts, self._release_image)
        self.catalog = catalog
        return catalog.base

    def give_up(self, reason: str) -> None:
        if self.catalog:
            self.catalog.close()
        if self.images:
            self.images.close(reason)
        self.decrees.spread([])
        self.cause = reason
        self.catalog = self.images = None
        self.shifts, self.usable, self.awaited = [], [], []

    def refresh(self) -> None:
        """Each limit is the least of all, so that a request can move to any replica."""
        if not (catalog := self.catalog):
            return
        if welcomes := [shift.welcome for shift in self.shifts]:
            catalog.set_limits(Limits.least_of(welcomes))
            catalog.takes_adapters = any(welcome.takes_adapters for welcome in welcomes)
        adapters = {name: adapter for name, adapter in catalog.adapters.items() if self._is_coming(adapter)}
        for shift in sorted(self.shifts, key=lambda shift: shift.replica.name, reverse=True):
            adapters |= {name: each for name, each in shift.adapters.items() if not self.decrees.is_behind(shift, name)}
        catalog.set_adapters(adapters)

    def expects(self, adapter: Adapter) -> bool:
        """Whether a request that no usable replica can take under it should wait."""
        listed = self.catalog and self.catalog.adapters.get(adapter.source.name)
        return bool(listed and version_of(listed) == version_of(adapter))

    def lend_image(self, digest: bytes, shift: Shift) -> None:
        assert self.images
        if digest not in shift.images:
            shift.images.add(digest)
            shift.link.send_encoded(self.images.holds.messages[digest])

    def _release_image(self, digest: bytes) -> None:
        for shift in self.shifts:
            shift.release_image(digest)

    def _is_coming(self, adapter: Adapter) -> bool:
        if any(self.decrees.is_loading(shift, adapter.source.name) for shift in self.shifts):
            return True
        return any(each.last_shift and self.decrees.will_serve(each.last_shift, adapter) for each in self.awaited)
