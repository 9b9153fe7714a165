"""What frontends leave with the core and ask it for. None of it needs a model."""

import time

from cypris_engine.frontends.connections import Frontends
from cypris_engine.frontends.keyed import KeyedGenerations
from cypris_engine.frontends.stored import StoredResponses
from cypris_engine.metrics.collector import Metrics
from cypris_proto import engine_messages as messages


class Records:
    def __init__(self, frontends: Frontends, metrics: Metrics) -> None:
        self._frontends, self._metrics = frontends, metrics
        self._keyed = KeyedGenerations()
        self._stored = StoredResponses()

    def handle(
        self, frontend: bytes, message: messages.Tally | messages.KeyNote | messages.KeyAbort | messages.Query
    ) -> None:
        match message:
            case messages.Ended():
                self._metrics.record_end(message)
            case messages.Asked():
                self._metrics.record_asked(message)
            case messages.KeyNote():
                self._keyed.post(frontend, message, time.monotonic())
            case messages.KeyAbort(key):
                if found := self._keyed.find(key, time.monotonic()):
                    self._frontends.send(found.frontend, messages.Interrupt(found.note.id))
            case _:
                self._frontends.send(frontend, messages.Reply(self._answer(message)))

    def _answer(self, query: messages.Query) -> bytes:
        match query:
            case messages.MetricsQuery():
                return self._metrics.exposition()
            case messages.KeyQuery(key):
                found = self._keyed.find(key, time.monotonic())
                return found.note.text if found else b""
            case messages.StorePut():
                return query.key if self._stored.put(query) else b""
            case messages.StoreQuery(key, part):
                return self._stored.read(key, part)
            case messages.StoreDelete(key):
                return key if self._stored.delete(key) else b""
