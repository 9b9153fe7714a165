"""All that lives as long as a model: it takes requests in, keeps the workers supplied, and sends tokens out."""

import os
import time
from collections import defaultdict
from collections.abc import Container
from typing import Literal

from msgspec.structs import replace

from cypris_engine.adapters.changes import AdapterChanges
from cypris_engine.adapters.decrees import Decrees
from cypris_engine.adapters.slots import AdapterSlots
from cypris_engine.admission import find_fault, find_misuse
from cypris_engine.cache.kv_cache import KVCache
from cypris_engine.drafting.drafting import drafting_for
from cypris_engine.frontends.connections import ChangeError, Frontends
from cypris_engine.frontends.greeting import Greeter
from cypris_engine.metrics.collector import Metrics
from cypris_engine.metrics.gauges import Gauges
from cypris_engine.ranks.node import Source
from cypris_engine.ranks.restarts import Life
from cypris_engine.request import Request
from cypris_engine.scheduling.grammars import Grammars, failed_by_grammar, for_adapter
from cypris_engine.scheduling.lookahead import Lookahead
from cypris_engine.scheduling.results import was_not_finite
from cypris_engine.scheduling.scheduler import Scheduler
from cypris_engine.scheduling.trials import Trials
from cypris_engine.start import Started
from cypris_proto import engine_messages as messages
from cypris_proto.images import Image
from cypris_proto.sampling import MAX_BEAM_SCORES
from cypris_proto.worker_messages import DropAdapter, Prepared, StepResult

ADAPTER_GONE = "the adapter was unloaded or replaced before this request reached the engine"
FLUSH_SECONDS = 0.01  # For ZMQ's thread to send a message, ahead of what may kill this process.

Reason = messages.EndReason | Literal["later"]


class Serving:
    def __init__(self, started: Started, frontends: Frontends, metrics: Metrics, decrees: Decrees) -> None:
        launch, names, model, self._text, sizes, self.workers, self._adapters = self.started = started
        self._launch, self._sizes, self._frontends, self._metrics = launch, sizes, frontends, metrics
        options = launch.engine.adapters
        slots = AdapterSlots(options) if options.has_slots else None
        drafting = drafting_for(launch.engine.speculation, model, sizes)
        self._abilities, cache = model.abilities, KVCache(sizes, model.layer_groups)
        self._scheduler = Scheduler(sizes, cache, slots, drafting, model.abilities.images)
        self._trials = Trials(self._scheduler, self._announce_trial)
        self._lookahead = Lookahead(sizes.step_tokens)
        self._grammars = Grammars(self._text, sizes.rows)
        self._open: dict[tuple[bytes, int], Request] = {}  # By frontend and request id.
        self._held: defaultdict[bytes, dict[bytes, Image]] = defaultdict(dict)  # By frontend and digest.
        self._opened_at, self._steps, self._earlier_successes = time.monotonic(), 0, metrics.successes
        self.greeter = Greeter(started, decrees)
        self.adapter_changes = AdapterChanges(self._adapters, decrees, frontends)
        self.gauges = Gauges(names[0], sizes, self._scheduler, self._open.values(), options.lora_slots, drafting)

    def life(self) -> Life:
        seconds = 0 if self.workers.is_stalled else time.monotonic() - self._opened_at
        return Life(self._steps, self._metrics.successes - self._earlier_successes, seconds, self._trials.in_session)

    def advance(self, ready: Container[Source]) -> None:
        """Take in what the workers have sent, and give them all that they have room for."""
        workers = self.workers
        for result in workers.results(ready):
            if isinstance(result, StepResult):
                self._deliver(result)
            elif isinstance(result, Prepared):
                self._take_grammar(result)
            elif load := self._adapters.take(result, time.monotonic()):
                self.adapter_changes.conclude(load)
        if workers.has_room() and (order := self._grammars.next_order() or self._adapters.next_order(time.monotonic())):
            workers.send(order)
            if isinstance(order, DropAdapter):
                self._grammars.keep_only({adapter.text_key for adapter in self._adapters.usable.values()})
        while self._wants_step() and (step := self._trials.schedule()):
            workers.send(step)

    def submit(self, frontend: bytes, spec: messages.TokenRequest) -> None:
        self.abort(frontend, spec.id, "abort")  # A repeated id replaces its request, rather than orphan it.
        adapter = self._adapters.usable.get(spec.adapter)
        if spec.adapter and not adapter:
            self._frontends.fail(frontend, spec.id, ADAPTER_GONE, refused=True)
            return
        vocab_size = ((adapter and adapter.description.text) or self._text).vocab_size
        most_scores = min(max(self.greeter.max_logprobs, MAX_BEAM_SCORES if spec.part else 0), vocab_size)
        virtual_tokens = adapter.description.virtual_tokens if adapter else 0
        held = self._held.get(frontend, {})
        fault = find_fault(spec, self._sizes, vocab_size, most_scores, virtual_tokens)
        if fault := fault or find_misuse(spec, self._abilities, held):
            self._frontends.fail(frontend, spec.id, fault)
            return
        if not self._launch.engine.enable_prefix_caching:  # The parts of a series still share their pages.
            spec.cache_salt = f"{frontend.hex()} {spec.series}" if spec.part else os.urandom(16).hex()
        if grammar := spec.sampling.grammar:
            spec.sampling = replace(spec.sampling, grammar=for_adapter(grammar, adapter))
        request = self._open[frontend, spec.id] = Request(frontend, spec, adapter, held)
        if adapter:
            self._adapters.enter(adapter)
        if self._grammars.enter(request):
            self._trials.add(request)

    def hold(self, frontend: bytes, image: Image) -> None:
        self._held[frontend][image.digest] = image

    def release(self, frontend: bytes, digest: bytes) -> None:
        self._held[frontend].pop(digest, None)

    def abort(self, frontend: bytes, request_id: int, reason: Reason) -> None:
        if request := self._open.get((frontend, request_id)):
            if self._grammars.leave(request):
                self._trials.remove(request)
            self._close(request, reason)

    def drop(self, frontends: Container[bytes], reason: messages.EndReason) -> int:
        """End all requests of those, without a word to them. Returns how many there were."""
        keys = [key for key in self._open if key[0] in frontends]
        for key in keys:
            self.abort(*key, reason)
        for frontend in [frontend for frontend in self._held if frontend in frontends]:
            del self._held[frontend]
        return len(keys)

    def give_up(self, reason: str) -> None:
        """End all requests and loads. Nothing may be asked of it afterwards."""
        self.drop({frontend for frontend, _ in self._open}, "error")
        self.adapter_changes.give_up(ChangeError(reason))

    def _wants_step(self) -> bool:
        return self.workers.has_room() and self._lookahead.wants_step(*self._scheduler.under_way)

    def _announce_trial(self, request: Request) -> None:
        self._frontends.send(request.frontend, messages.OnTrial(request.id))
        time.sleep(FLUSH_SECONDS)

    def _take_grammar(self, report: Prepared) -> None:
        for request in self._grammars.take(report):
            if report.fault:
                self._close(request, "error")
                output = failed_by_grammar(messages.Output(request.id, []), report.fault)
                self._frontends.send(request.frontend, messages.Outputs([output]))
            else:
                self._trials.add(request)

    def _deliver(self, result: StepResult) -> None:
        now, self._steps = time.monotonic(), self._steps + 1
        by_frontend: defaultdict[bytes, list[messages.Output]] = defaultdict(list)
        for request, output in self._scheduler.update(result):
            by_frontend[request.frontend].append(output)
            if output.tokens or output.finish in ("length", "stop"):
                self._metrics.record_tokens(request, len(output.tokens), now)
            if output.finish:
                self._metrics.not_finite += was_not_finite(request, output)
                self._grammars.leave(request)
                self._close(request, output.finish)
        for frontend, outputs in by_frontend.items():
            self._frontends.send(frontend, messages.Outputs(outputs))
        self._lookahead.record_result(now, more_under_way=any(self._scheduler.under_way))

    def _close(self, request: Request, reason: Reason) -> None:
        del self._open[request.frontend, request.id]
        if reason != "later":
            self._metrics.record_finish(request, reason)
        if request.adapter:
            self._adapters.leave(request.adapter, time.monotonic())
