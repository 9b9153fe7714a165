"""Adapters as `LLM`'s calls name them, in the classes of vLLM and Aphrodite. Each is loaded on first use."""

import itertools
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

from cypris.offline.engine import LocalEngine
from cypris_proto.adapters import Adapter, AdapterKind, AdapterSource
from cypris_proto.engine_messages import LoadAdapter, UnloadAdapter


@dataclass
class LoRARequest:
    """`lora_path` is a PEFT folder or a model id. A name from `lora_modules` needs none.

    The files are read again when the name comes with a new path or id, or with `load_inplace`.
    """

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str] = ""
    _: KW_ONLY
    lora_local_path: str | os.PathLike[str] | None = None  # The older name of lora_path.
    base_model_name: str | None = None  # Only a label.
    load_inplace: bool = False


@dataclass
class PromptAdapterRequest:
    """The same for a soft prompt. The number of its virtual tokens is checked, if it is given."""

    prompt_adapter_name: str
    prompt_adapter_id: int
    prompt_adapter_local_path: str | os.PathLike[str] = ""
    prompt_adapter_num_virtual_tokens: int = 0


LoRAs = LoRARequest | Sequence[LoRARequest | None] | None
SoftPrompts = PromptAdapterRequest | Sequence[PromptAdapterRequest | None] | None


class Wish(NamedTuple):
    source: AdapterSource
    id: int
    reload: bool = False
    virtual_tokens: int = 0


def list_wishes(loras: LoRAs, soft_prompts: SoftPrompts, count: int) -> list[Wish | None]:
    """One for each prompt."""
    wishes: list[Wish | None] = []
    first = _for_each("lora_request", LoRARequest, loras, count)
    second = _for_each("prompt_adapter_request", PromptAdapterRequest, soft_prompts, count)
    for lora, soft in zip(first, second, strict=True):
        if lora and soft:
            raise ValueError(f"prompt {len(wishes)} has a lora_request and a prompt_adapter_request: it can take one")
        wishes.append(lora or soft)
    return wishes


def _for_each(
    argument: str, kind: type[LoRARequest | PromptAdapterRequest], given: Any, count: int
) -> list[Wish | None]:
    if given is None or isinstance(given, kind):
        return [None if given is None else _wish(given)] * count
    if not isinstance(given, Sequence) or not all(each is None or isinstance(each, kind) for each in given):
        raise TypeError(f"{argument} must be a {kind.__name__}, or a list with one or None for each prompt")
    if given and len(given) != count:
        raise ValueError(f"{argument} has {len(given)} entries for {count} prompts: give one, or one for each")
    return [each and _wish(each) for each in given or [None] * count]


def _wish(given: LoRARequest | PromptAdapterRequest) -> Wish:
    if isinstance(given, LoRARequest):
        source = _source("lora", given.lora_name, given.lora_path or given.lora_local_path or "")
        return Wish(source, given.lora_int_id, given.load_inplace)
    source = _source("soft prompt", given.prompt_adapter_name, given.prompt_adapter_local_path)
    return Wish(source, given.prompt_adapter_id, virtual_tokens=given.prompt_adapter_num_virtual_tokens)


def _source(kind: AdapterKind, name: object, path: str | os.PathLike[str]) -> AdapterSource:
    """The engine stays in the folder that it started in, and the program may not."""
    path = os.path.expanduser(os.fsdecode(path))
    return AdapterSource(kind, str(name), os.path.abspath(path) if os.path.exists(path) else path)


@dataclass(eq=False)
class _Load:
    source: AdapterSource  # As the caller gave it.
    ids: set[int]
    name: str  # In the engine. Calls under way may need several loads of one name.
    adapter: Adapter | None = None  # Not if the load was interrupted.
    users: int = 0


class Adapters:
    """A load stays while a call uses it, and then until its name is given anew or its room is needed."""

    def __init__(self, engine: LocalEngine) -> None:
        self._engine, self._lock = engine, threading.Lock()
        self._from_start = engine.catalog.adapters
        self._loads: list[_Load] = []  # The least recently used first.

    @contextmanager
    def held(self, wishes: list[Wish | None]) -> Iterator[list[Adapter | None]]:
        alike: dict[AdapterSource, set[Wish]] = {}
        for wish in filter(None, wishes):
            alike.setdefault(wish.source, set()).add(wish)
        with ExitStack() as stack:
            adapters = {source: self._hold(source, group, stack) for source, group in alike.items()}
            for wish in itertools.chain(*alike.values()):
                if wish.virtual_tokens not in (0, has := adapters[wish.source].description.virtual_tokens):
                    raise ValueError(f"{wish.source.name!r} has {has} virtual tokens, not {wish.virtual_tokens}")
            yield [wish and adapters[wish.source] for wish in wishes]

    def _hold(self, source: AdapterSource, wishes: set[Wish], stack: ExitStack) -> Adapter:
        ids, reload = {wish.id for wish in wishes}, any(wish.reload for wish in wishes)
        if (adapter := self._from_start.get(source.name)) and adapter.source.kind == source.kind:
            if not source.path or (source == _source(source.kind, source.name, adapter.source.path) and not reload):
                return adapter
        elif not source.path:
            raise ValueError(f"the adapter {source.name!r} needs a path, since the LLM was not started with it")
        with self._lock:
            fitting = [load for load in self._loads if load.adapter and load.source == source and ids <= load.ids]
            load = fitting[-1] if fitting and not reload else self._load(source, ids)
            self._loads.sort(key=lambda other: other is load)
            load.users += 1
        stack.callback(self._release, load)
        assert load.adapter
        return load.adapter

    def _release(self, load: _Load) -> None:
        with self._lock:
            load.users -= 1

    def _load(self, source: AdapterSource, ids: set[int]) -> _Load:
        engine = self._engine
        for idle in sorted(self._loads, key=lambda load: load.source.name != source.name):
            is_full = len(engine.catalog.adapters) >= engine.most_adapters
            if not idle.users and (is_full or idle.source.name == source.name):
                self._loads.remove(idle)
                engine.administer(UnloadAdapter(idle.source.kind, idle.name))
        taken = {*engine.catalog.names, *(load.name for load in self._loads)}
        names = itertools.chain([source.name], (f"{source.name}-{number}" for number in itertools.count(2)))
        self._loads.append(load := _Load(source, ids, next(name for name in names if name not in taken)))
        done = engine.administer(LoadAdapter(AdapterSource(source.kind, load.name, source.path)))
        if done.fault:
            self._loads.remove(load)
            raise ValueError(done.fault)
        load.adapter = engine.catalog.adapters[load.name]
        return load
