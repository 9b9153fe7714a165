"""The adapters of one model: those that the ranks are reading, those that are served, and those on their way out."""

import hashlib
import logging
import math
from collections import Counter
from collections.abc import Container, Iterator
from dataclasses import dataclass, field

import msgspec

from cypris_engine.frontends.connections import Asker, ChangeError
from cypris_proto.adapters import LONGEST_NAME, LONGEST_PATH, Adapter, AdapterDescription, AdapterKind, AdapterSource
from cypris_proto.byte_sizes import show_size
from cypris_proto.config import AdapterConfig
from cypris_proto.engine_messages import Decree, LoadAdapter, UnloadAdapter
from cypris_proto.worker_messages import AdapterRead, DropAdapter, ReadAdapter

MOST_READS = 4  # At once. Other loads wait their turn.
GRACE_SECONDS = 10.0  # For a request that is on its way here, and between the parts of a series.
NOUNS: dict[AdapterKind, str] = {"lora": "LoRA adapter", "soft prompt": "soft prompt"}

log = logging.getLogger(__name__)


@dataclass
class Load:
    id: int
    source: AdapterSource
    asker: Asker | None  # None at the start.
    decree: Decree | None = None  # That it follows.
    followers: list[tuple[Asker, Decree]] = field(default_factory=list)  # Adoptions that wait for its end.
    descriptions: list[AdapterDescription] = field(default_factory=list)  # Of the ranks that are done.
    adapter: Adapter | None = None  # It ends with this, or with a fault.
    fault: str | None = None


class AdapterRegistry:
    def __init__(
        self, options: AdapterConfig, model_names: Container[str], max_model_len: int, ranks: int, ids: Iterator[int]
    ) -> None:
        self._options, self._model_names, self._max_model_len = options, model_names, max_model_len
        self._ranks, self._ids = ranks, ids
        self.loads: dict[str, Load] = {}  # By name, oldest first.
        self.served: dict[str, Adapter] = {}  # By name.
        self.usable: dict[int, Adapter] = {}  # By id: those, and the retired.
        self._reading: dict[int, Load] = {}
        self._retired: dict[int, float] = {}  # When each was last of use.
        self._users: Counter[int] = Counter()
        self._to_drop: list[int] = []

    def load(self, change: LoadAdapter, asker: Asker | None) -> Load:
        source, most = change.source, self._options.max_cpu_loras
        self._check(source)
        if source.name in self.loads:
            raise ChangeError(f"an adapter named {source.name!r} is being loaded already", "busy")
        if (old := self.served.get(source.name)) and not change.replace:
            raise ChangeError(f"a {NOUNS[old.source.kind]} named {source.name!r} is loaded already: unload it first")
        if len({*self.served, *self.loads, source.name}) > most:
            raise ChangeError(f"no more than {most} adapter(s) may be loaded: unload one, or raise --max-cpu-loras")
        if len(self.usable) + len(self.loads) >= 2 * most and not self._expire(math.inf):
            raise ChangeError("too many unloaded or replaced adapters still have requests (--max-cpu-loras)", "busy")
        self.loads[source.name] = Load(next(self._ids), source, asker)
        return self.loads[source.name]

    def unload(self, change: UnloadAdapter, now: float) -> tuple[Adapter | None, Load | None]:
        """What was served under the name, and what was being loaded under it."""
        adapter, load = self.served.get(change.name), self.loads.get(change.name)
        adapter = adapter if adapter and adapter.source.kind == change.kind else None
        load = load if load and load.source.kind == change.kind else None
        if not (adapter or load):
            raise ChangeError(f"no {NOUNS[change.kind]} is named {change.name[:LONGEST_NAME]!r}", "not found")
        if adapter:
            self._retired[self.served.pop(change.name).id] = now
            log.info("Unloaded the %s %r.", NOUNS[change.kind], change.name)
        return adapter, self._fail(load, "it was unloaded meanwhile") if load else None

    def next_order(self, now: float) -> ReadAdapter | DropAdapter | None:
        if self._to_drop or (self._retired and self._expire(now)):
            return DropAdapter(self._to_drop.pop())
        if len(self._reading) == min(len(self.loads), MOST_READS):
            return None
        load = next(load for load in self.loads.values() if load.id not in self._reading)
        self._reading[load.id] = load
        return ReadAdapter(load.id, load.source)

    def take(self, read: AdapterRead, now: float) -> Load | None:
        """The load that this report ends, if any."""
        if not (load := self._reading.get(read.id)):
            return None
        if not (description := read.description):
            return self._fail(load, read.fault or "it could not be read")
        load.descriptions.append(description)
        if description.digest != load.descriptions[0].digest:
            return self._fail(load, "the ranks found different files")
        if (virtual := description.virtual_tokens) >= self._max_model_len:
            return self._fail(load, f"its {virtual} tokens fill the context of {self._max_model_len} (--max-model-len)")
        return self._serve(load, now) if len(load.descriptions) == self._ranks else None

    def enter(self, adapter: Adapter) -> None:
        """For each of its requests. The ranks keep it until all have left."""
        self._users[adapter.id] += 1

    def leave(self, adapter: Adapter, now: float) -> None:
        self._users[adapter.id] -= 1
        if adapter.id in self._retired:
            self._retired[adapter.id] = now

    def _check(self, source: AdapterSource) -> None:
        if source.kind == "lora" and not self._options.lora_slots:
            raise ChangeError("the model was started without room for LoRA adapters: give it --enable-lora")
        if source.kind == "soft prompt" and not self._options.soft_prompt_slots:
            raise ChangeError("the model was started without room for soft prompts: give it --enable-prompt-adapter")
        for what, text, longest in (("name", source.name, LONGEST_NAME), ("path", source.path, LONGEST_PATH)):
            if not (text.strip() and len(text) <= longest and text.isprintable()):
                raise ChangeError(f"an adapter's {what} must have 1 to {longest} printable characters")
        if source.name in self._model_names:
            raise ChangeError(f"{source.name!r} is a name of the model itself: give the adapter another")

    def _serve(self, load: Load, now: float) -> Load:
        source = load.source
        description = next((each for each in load.descriptions if each.text), load.descriptions[0])
        text_key = hashlib.sha256(msgspec.msgpack.encode(description.text)).hexdigest() if description.text else ""
        del self.loads[source.name], self._reading[load.id]
        if old := self.served.get(source.name):
            self._retired[old.id] = now
        load.adapter = Adapter(load.id, source, description, text_key)
        self.served[source.name] = self.usable[load.id] = load.adapter
        size = show_size(sum(each.host_bytes for each in load.descriptions))
        log.info("Loaded the %s %r from %s (%s).", NOUNS[source.kind], source.name, source.path, size)
        return load

    def _fail(self, load: Load, cause: str) -> Load:
        del self.loads[load.source.name]
        if self._reading.pop(load.id, None):
            self._to_drop.append(load.id)
        load.fault = f"cannot load the {NOUNS[load.source.kind]} {load.source.name!r}: {cause}"
        return load

    def _expire(self, now: float) -> bool:
        """Whether any retired adapter's time was up."""
        over = [each for each, used in self._retired.items() if not self._users[each] and now - used >= GRACE_SECONDS]
        for adapter_id in over:
            del self._retired[adapter_id], self.usable[adapter_id], self._users[adapter_id]
        self._to_drop += over
        return bool(over)
