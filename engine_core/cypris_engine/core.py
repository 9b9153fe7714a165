"""The core's loop: take requests in, keep the workers supplied with steps, and send tokens out."""

import logging
import random
import time
from collections import defaultdict

import zmq

from cypris_engine.admission import find_fault
from cypris_engine.frontends import Frontends
from cypris_engine.kv_cache import KVCache
from cypris_engine.lookahead import Lookahead
from cypris_engine.metrics import THROUGHPUT_SECONDS, Metrics
from cypris_engine.request import Request
from cypris_engine.scheduler import Scheduler
from cypris_engine.workers import Workers
from cypris_proto import engine_messages as messages
from cypris_proto.description import ModelDescription, Sizes
from cypris_proto.launch import EngineLaunch
from cypris_proto.worker_messages import StepResult

log = logging.getLogger(__name__)


class Core:
    def __init__(
        self, launch: EngineLaunch, model: ModelDescription, sizes: Sizes, frontends: Frontends, workers: Workers
    ) -> None:
        self._launch, self._model, self._sizes = launch, model, sizes
        self._frontends, self._workers = frontends, workers
        self._names = list(launch.model.served_model_name or [launch.model.model])
        self._max_logprobs = min(launch.engine.max_logprobs, model.text.vocab_size)
        self._scheduler = Scheduler(sizes, KVCache(sizes.pages, sizes.page_size, model.layer_groups))
        self._lookahead = Lookahead(sizes.step_tokens)
        self._metrics = Metrics(launch.engine, self._names[0], sizes, self._scheduler)
        self._seeds = random.Random(launch.model.seed)
        self._open: dict[tuple[bytes, int], Request] = {}  # By frontend and request id.

    def run(self) -> None:
        poller = zmq.Poller()
        poller.register(self._frontends.socket, zmq.POLLIN)
        poller.register(self._workers.fileno(), zmq.POLLIN)
        while True:
            ready = dict(poller.poll(int(1000 * THROUGHPUT_SECONDS)))
            if self._frontends.socket in ready:
                for frontend, message in self._frontends.receive():
                    self._handle(frontend, message)
            if self._workers.fileno() in ready:
                self._deliver(self._workers.receive(StepResult))
            while self._lookahead.wants_step(*self._scheduler.under_way) and (step := self._scheduler.schedule()):
                self._workers.send(step)
            self._metrics.roll_throughput(time.monotonic())

    def say_goodbye(self, reason: str) -> None:
        """Tell those with open requests why the engine is going away."""
        for frontend in {frontend for frontend, _ in self._open}:
            self._frontends.send(frontend, messages.Goodbye(reason))

    def _handle(self, frontend: bytes, message: messages.ToEngine) -> None:
        match message:
            case messages.Submit(request):
                self._submit(frontend, request)
            case messages.Abort(ids, reason):
                for request_id in ids:
                    self._abort((frontend, request_id), reason)
            case messages.MetricsQuery():
                self._send(frontend, messages.MetricsReply(self._metrics.exposition()))
            case messages.Hello(version):
                self._send(frontend, self._greeting(version))

    def _greeting(self, version: int) -> messages.Welcome | messages.Goodbye:
        if version != messages.PROTOCOL_VERSION:
            return messages.Goodbye(
                f"the engine speaks protocol {messages.PROTOCOL_VERSION} and this frontend {version}: "
                "run the same release of Cypris on both"
            )
        return messages.Welcome(
            model_names=self._names,
            model_source=self._launch.model.model,
            text=self._model.text,
            max_model_len=self._sizes.max_model_len,
            max_logprobs=self._max_logprobs,
            seed=self._seeds.getrandbits(63),
        )

    def _submit(self, frontend: bytes, spec: messages.TokenRequest) -> None:
        self._abort((frontend, spec.id), "abort")  # A repeated id replaces its request, rather than orphan it.
        if fault := find_fault(spec, self._sizes, self._model.text.vocab_size, self._max_logprobs):
            self._send(frontend, messages.Outputs([messages.Output(spec.id, [], finish="error", error=fault)]))
            return
        request = self._open[frontend, spec.id] = Request(frontend, spec)
        self._scheduler.add(request)

    def _abort(self, key: tuple[bytes, int], reason: str) -> None:
        if request := self._open.pop(key, None):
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
