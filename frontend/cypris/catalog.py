"""The names that the engines serve: one model's, and its adapters'."""

import threading
from collections.abc import Collection
from functools import partial
from itertools import islice

from cypris.errors import ApiError
from cypris.postponing import wait_or_postpone
from cypris.served_model import Limits, ServedModel
from cypris_proto.adapters import Adapter
from cypris_proto.engine_messages import Welcome

KEPT_TEXTS = 16  # Adapters' own tokenizers and templates, with their processes. One that was let go is built again.
KEPT_NAMES = 1024
MOST_NAMED = 16  # In an error.


class Catalog:
    """The event loop changes it, and any thread reads it."""

    def __init__(self, welcome: Welcome) -> None:
        self.base, self._limits = ServedModel(welcome), Limits.least_of([welcome])
        self.adapters: dict[str, Adapter] = {}  # By name. It is replaced, never changed.
        self.takes_adapters = welcome.takes_adapters
        self._former: tuple[str, ...] = ()  # The names of the last that were unloaded.
        self._texts: dict[str, ServedModel] = {}  # By key, least recently used first.
        self._texts_lock, self._building = threading.Lock(), threading.Lock()

    @property
    def names(self) -> list[str]:
        return [*self.base.names, *self.adapters]

    def set_adapters(self, adapters: dict[str, Adapter]) -> None:
        self._former = (*self._former, *(name for name in self.adapters if name not in adapters))[-KEPT_NAMES:]
        self.adapters = adapters
        self._trim()

    def set_limits(self, limits: Limits) -> None:
        if limits != self._limits:
            with self._texts_lock:
                self.base, self._limits = self.base.with_limits(limits), limits
                self._texts = {key: model.with_limits(limits) for key, model in self._texts.items()}

    def knows(self, name: str) -> bool:
        """Also that of an adapter that has gone, for which the model must not stand in."""
        return name in self.base.names or name in self.adapters or name in self._former

    def is_slow(self, name: str | None) -> bool:
        """Whether `model` would have to build a tokenizer."""
        adapter = self.adapters.get(name or "")
        return bool(adapter and adapter.description.text and adapter.text_key not in self._texts)

    def model(self, name: str | None) -> ServedModel:
        """Without a name, the base model."""
        if adapter := (adapters := self.adapters).get(name or ""):
            return self.under(adapter)
        check_name([*self.base.names, *adapters], name)
        return self.base

    def under(self, adapter: Adapter | None) -> ServedModel:
        return self.with_text_of(adapter).with_adapter(adapter) if adapter else self.base

    def with_text_of(self, adapter: Adapter | None) -> ServedModel:
        """Adapters with equal texts get the same object."""
        if not adapter or not adapter.description.text:
            return self.base
        return self._recall(adapter) or wait_or_postpone(partial(self._build, adapter))

    def close(self) -> None:
        self.adapters = {}
        self._trim()
        self.base.close()

    def _recall(self, adapter: Adapter) -> ServedModel | None:
        with self._texts_lock:
            if model := self._texts.pop(adapter.text_key, None):
                self._texts[adapter.text_key] = model
        return model

    def _build(self, adapter: Adapter) -> ServedModel:
        assert adapter.description.text
        with self._building:
            if not (model := self._recall(adapter)):
                model = self.base.with_text(adapter.description.text)
                with self._texts_lock:
                    model = self._texts[adapter.text_key] = model.with_limits(self._limits)
        self._trim()
        return model

    def _trim(self) -> None:
        with self._texts_lock:
            wanted = {adapter.text_key for adapter in self.adapters.values()}
            kept = [key for key in self._texts if key in wanted][-KEPT_TEXTS:]
            dropped = [self._texts.pop(key) for key in self._texts.keys() - kept]
        for model in dropped:
            model.close()


def check_name(names: Collection[str], asked: str | None) -> None:
    """A request may leave it out."""
    if asked and asked not in names:
        listed = [repr(name) for name in islice(names, MOST_NAMED)]
        if len(names) > MOST_NAMED:
            listed.append("another of /v1/models")
        message = f"model: {asked[:200]!r} is not served here; use {' or '.join(listed)}"
        raise ApiError(404, message, field="model", code="model_not_found")
