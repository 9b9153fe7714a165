"""The core's loop: take requests in, keep the workers supplied with steps, and send tokens out."""

import logging
import math
import os
import random
import time
from collections import defaultdict

import zmq

from cypris_engine.admission import find_fault
from cypris_engine.frontends import Frontends
from cypris_engine.grammars import Grammars, failed_by_grammar
from cypris_engine.keyed import KeyedGenerations
from cypris_engine.kv_cache import KVCache
from cypris_engine.lookahead import Lookahead
from cypris_engine.metrics import THROUGHPUT_SECONDS, Metrics
from cypris_engine.request import Request
from cypris_engine.scheduler import Scheduler
from cypris_engine.stored import StoredResponses
from cypris_engine.workers import Workers
from cypris_proto import engine_messages as messages
from cypris_proto.description import ModelDescription, Sizes, TextInterface
from cypris_proto.launch import EngineLaunch
from cypris_proto.sampling import MAX_BEAM_SCORES
from cypris_proto.worker_messages import Prepared, StepResult

log = logging.getLogger(__name__)


class Core:
    def __init__(
        self,
        launch: EngineLaunch,
        model: ModelDescription,
        text: TextInterface,
        sizes: Sizes,
        frontends: Frontends,
        workers: Workers,
    ) -> None:
        self._launch, self._text, self._sizes = launch, text, sizes
        self._frontends, self._workers = frontends, workers
        self._names = list(launch.model.served_model_name or [launch.model.model])
        self._max_logprobs = min(launch.engine.max_logprobs, text.vocab_size)
        self._scheduler = Scheduler(sizes, KVCache(sizes, model.layer_groups))
        self._lookahead = Lookahead(sizes.step_tokens)
        self._grammars = Grammars(text, sizes.rows)
        self._metrics = Metrics(launch.engine, self._names[0], sizes, self._scheduler, self._grammars.count_held)
        self._seeds = random.Random(launch.model.seed)
        self._keyed = KeyedGenerations()
        self._stored = StoredResponses()
        self._open: dict[tuple[bytes, int], Request] = {}  # By frontend and request id.

    def run(self) -> None:
        poller = zmq.Poller()
        for source in (self._frontends.socket, *self._workers.sources()):
            poller.register(source, zmq.POLLIN)
        while True:
            ready = dict(poller.poll(math.ceil(1000 * min(THROUGHPUT_SECONDS, self._workers.seconds_to_look()))))
            if self._frontends.socket in ready:
                for frontend, message in self._frontends.receive():
                    self._handle(frontend, message)
            for result in self._workers.results(ready):
                if isinstance(result, StepResult):
                    self._deliver(result)
                else:
                    self._release(result)
            if self._workers.has_room() and (order := self._grammars.next_order()):
                self._workers.send(order)
            while self._wants_step() and (step := self._scheduler.schedule()):
                self._workers.send(step)
            self._metrics.roll_throughput(time.monotonic())

    def say_goodbye(self, reason: str) -> None:
        """Tell those with open requests why the engine is going away."""
        for frontend in {frontend for frontend, _ in self._open}:
            self._frontends.send(frontend, messages.Goodbye(reason))

    def _wants_step(self) -> bool:
        return self._workers.has_room() and self._lookahead.wants_step(*self._scheduler.under_way)

    def _handle(self, frontend: bytes, message: messages.ToEngine) -> None:
        match message:
            case messages.Submit(request):
                self._submit(frontend, request)
            case messages.Abort(ids, reason):
                for request_id in ids:
                    self._abort((frontend, request_id), reason)
            case messages.Ended():
                self._metrics.record_end(message)
            case messages.KeyNote():
                self._keyed.post(frontend, message, time.monotonic())
            case messages.KeyAbort(key):
                if found := self._keyed.find(key, time.monotonic()):
                    self._send(found.frontend, messages.Interrupt(found.note.id))
            case messages.Hello(version):
                self._send(frontend, self._greeting(version))
            case _:
                self._send(frontend, messages.Reply(self._answer(message)))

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

    def _greeting(self, version: int) -> messages.Welcome | messages.Goodbye:
        if version != messages.PROTOCOL_VERSION:
            return messages.Goodbye(
                f"the engine speaks protocol {messages.PROTOCOL_VERSION} and this frontend {version}: "
                "run the same release of Cypris on both"
            )
        return messages.Welcome(
            model_names=self._names,
            model_source=self._launch.model.model,
            text=self._text,
            max_model_len=self._sizes.max_model_len,
            max_logprobs=self._max_logprobs,
            seed=self._seeds.getrandbits(63),
        )

    def _submit(self, frontend: bytes, spec: messages.TokenRequest) -> None:
        self._abort((frontend, spec.id), "abort")  # A repeated id replaces its request, rather than orphan it.
        most_scores = min(max(self._max_logprobs, MAX_BEAM_SCORES if spec.part else 0), self._text.vocab_size)
        if fault := find_fault(spec, self._sizes, self._text.vocab_size, most_scores):
            self._send(frontend, messages.Outputs([messages.Output(spec.id, [], finish="error", error=fault)]))
            return
        request = self._open[frontend, spec.id] = Request(frontend, spec)
        if not self._launch.engine.enable_prefix_caching:  # The parts of a series still share their pages.
            request.cache_salt = f"{frontend.hex()} {spec.series}" if spec.part else os.urandom(16).hex()
        if self._grammars.enter(request):
            self._scheduler.add(request)

    def _release(self, report: Prepared) -> None:
        requests = self._grammars.take(report)
        if not report.fault:
            for request in requests:
                self._scheduler.add(request)
            return
        for request in requests:  # All leave first: a send may abort what is open.
            del self._open[request.frontend, request.id]
            self._metrics.record_finish(request, "error")
        for request in requests:
            output = failed_by_grammar(messages.Output(request.id, []), report.fault)
            self._send(request.frontend, messages.Outputs([output]))

    def _abort(self, key: tuple[bytes, int], reason: messages.EndReason) -> None:
        if request := self._open.pop(key, None):
            if self._grammars.leave(request):
                self._scheduler.remove(request)
            self._metrics.record_finish(request, reason)

    def _deliver(self, result: StepResult) -> None:
        now = time.monotonic()
        by_frontend: defaultdict[bytes, list[messages.Output]] = defaultdict(list)
        for request, output in self._scheduler.update(result):
            by_frontend[request.frontend].append(output)
            if output.tokens or output.finish == "length":
                self._metrics.record_tokens(request, len(output.tokens), now)
            if output.finish:
                del self._open[request.frontend, request.id]
                self._grammars.leave(request)
                self._metrics.record_finish(request, output.finish)
        for frontend, outputs in by_frontend.items():
            self._send(frontend, messages.Outputs(outputs))
        self._lookahead.record_result(now, more_under_way=any(self._scheduler.under_way))

    def _send(self, frontend: bytes, message: messages.ToFrontend) -> None:
        if self._frontends.send(frontend, message):
            return
        orphans = [key for key in self._open if key[0] == frontend]
        if orphans:
            log.warning("A frontend has left; its %d requests are dropped.", len(orphans))
        for key in orphans:
            self._abort(key, "abort")
