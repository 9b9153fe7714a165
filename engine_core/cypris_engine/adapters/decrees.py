"""What operators last did with each adapter's name, as far as this engine has followed it."""

import time
from collections.abc import Container

from cypris_proto.adapters import AdapterKind
from cypris_proto.engine_messages import Decree

MOST_UNLOADS = 1024  # The other decrees are those of served adapters.


class Decrees:
    def __init__(self) -> None:
        self.by_name: dict[str, Decree] = {}
        self._newest = 0

    def is_news(self, decree: Decree) -> bool:
        self._newest = max(self._newest, decree.stamp)
        return decree.name not in self.by_name or self.by_name[decree.name].stamp < decree.stamp

    def mint(self, kind: AdapterKind, name: str, path: str | None) -> Decree:
        """It beats all that were heard of, however the replicas' clocks differ."""
        self._newest = min(max(time.time_ns(), self._newest + 1), 2**64 - 1)  # The most that a message holds.
        return Decree(self._newest, kind, name, path)

    def record(self, decree: Decree) -> None:
        self.by_name[decree.name] = decree
        if len(unloads := [each for each in self.by_name.values() if each.path is None]) > MOST_UNLOADS:
            del self.by_name[min(unloads, key=lambda each: each.stamp).name]

    def forget_loads_beyond(self, served: Container[str]) -> None:
        self.by_name = {name: each for name, each in self.by_name.items() if each.path is None or name in served}
