"""All that lives as long as a set of workers: it takes requests in, keeps the workers supplied, and sends tokens out.

A request passes `Intake`, waits in `Grammars` if its grammar is new and in `Trials` if it is a suspect, and is then the
scheduler's until it ends.
"""

import time
from collections import defaultdict
from collections.abc import Container
from typing import Literal

from cypris_engine.adapters.changes import AdapterChanges
from cypris_engine.adapters.decrees import Decrees
from cypris_engine.adapters.slots import AdapterSlots
from cypris_engine.cache.kv_cache import KVCache
from cypris_engine.drafting.drafting import drafting_for
from cypris_engine.frontends.connections import ChangeError, Frontends
from cypris_engine.frontends.greeting import Greeter
from cypris_engine.intake import Intake
from cypris_engine.metrics.collector import Metrics
from cypris_engine.metrics.gauges import Gauges
from cypris_engine.ranks.node import Source
from cypris_engine.ranks.restarts import Life
from cypris_engine.request import Request
from cypris_engine.scheduling.grammars import Grammars, failed_by_grammar
from cypris_engine.scheduling.lookahead import Lookahead
from cypris_engine.scheduling.results import was_not_finite
from cypris_engine.scheduling.scheduler import Scheduler
from cypris_engine.scheduling.trials import Trials
from cypris_engine.start import Started
from cypris_proto.engine_messages import EndReason, OnTrial, Output, Outputs, TokenRequest
from cypris_proto.worker_messages import DropAdapter, Prepared, StepResult

FLUSH_SECONDS = 0.01  # For ZMQ's thread to send a message, ahead of what may kill this process.

Reason = EndReason | Literal["later"]


class Serving:
    def __init__(self, started: Started, frontends: Frontends, metrics: Metrics, decrees: Decrees) -> None:
        options, model, sizes = started.launch.engine, started.model, started.sizes
        self.started, self.workers, self._adapters = started, started.workers, started.adapters
        self._frontends, self._metrics = frontends, metrics
        self._open: dict[tuple[bytes, int], Request] = {}  # By frontend and request id.

        cache, slots = KVCache(sizes, model.layer_groups), AdapterSlots(options.adapters)
        drafting = drafting_for(options.speculation, model, sizes)
        self.intake = Intake(started)
        self._grammars = Grammars(started.text, sizes.rows)
        self._scheduler = Scheduler(sizes, cache, slots, drafting, model.abilities.images)
        self._trials = Trials(self._scheduler, self._announce_trial)
        self._lookahead = Lookahead(sizes.step_tokens)

        self.greeter = Greeter(started, decrees)
        self.adapter_changes = AdapterChanges(self._adapters, decrees, frontends)
        lora_slots = options.adapters.lora_slots
        self.gauges = Gauges(started.names[0], sizes, self._scheduler, self._open.values(), lora_slots, drafting)
        self._opened_at, self._steps, self._earlier_successes = time.monotonic(), 0, metrics.successes

    def submit(self, frontend: bytes, spec: TokenRequest) -> None:
        self.abort(frontend, spec.id, "abort")  # A repeated id replaces its request, rather than orphan it.
        request = self.intake.take(frontend, spec)
        if isinstance(request, Output):
            self._frontends.send(frontend, Outputs([request]))
            return
        self._open[frontend, spec.id] = request
        if request.adapter:
            self._adapters.enter(request.adapter)
        if self._grammars.enter(request):
            self._trials.add(request)

    def advance(self, ready: Container[Source]) -> None:
        """Take in what the workers have sent, and give them all that they have room for."""
        for result in self.workers.results(ready):
            if isinstance(result, StepResult):
                self._deliver(result)
            elif isinstance(result, Prepared):
                self._take_grammar(result)
            elif load := self._adapters.take(result, time.monotonic()):
                self.adapter_changes.conclude(load)
        if self.workers.has_room():
            self._send_side_order()
        while self._wants_step() and (step := self._trials.schedule()):
            self.workers.send(step)

    def abort(self, frontend: bytes, request_id: int, reason: Reason) -> None:
        if request := self._open.get((frontend, request_id)):
            if self._grammars.leave(request):
                self._trials.remove(request)
            self._close(request, reason)

    def drop(self, frontends: Container[bytes], reason: EndReason) -> int:
        """End all requests of those, without a word to them. Returns how many there were."""
        keys = [(frontend, request_id) for frontend, request_id in self._open if frontend in frontends]
        for frontend, request_id in keys:
            self.abort(frontend, request_id, reason)
        self.intake.release_images_of(frontends)
        return len(keys)

    def give_up(self, reason: str) -> None:
        """End all requests and loads. Nothing may be asked of it afterwards."""
        self.drop({frontend for frontend, _ in self._open}, "error")
        self.adapter_changes.give_up(ChangeError(reason))

    def life(self) -> Life:
        return Life(
            steps=self._steps,
            successes=self._metrics.successes - self._earlier_successes,
            seconds=0 if self.workers.is_stalled else time.monotonic() - self._opened_at,
            ended_on_trial=self._trials.in_session,
        )

    def _wants_step(self) -> bool:
        steps, tokens = self._scheduler.steps_under_way, self._scheduler.tokens_under_way
        return self.workers.has_room() and self._lookahead.wants_step(steps, tokens)

    def _deliver(self, result: StepResult) -> None:
        now = time.monotonic()
        by_frontend: defaultdict[bytes, list[Output]] = defaultdict(list)
        for request, output in self._scheduler.update(result):
            by_frontend[request.frontend].append(output)
            if output.tokens or output.finish in ("length", "stop"):
                self._metrics.record_tokens(request, len(output.tokens), now)
            if output.finish:
                self._metrics.not_finite += was_not_finite(request, output)
                self._grammars.leave(request)
                self._close(request, output.finish)
        for frontend, outputs in by_frontend.items():
            self._frontends.send(frontend, Outputs(outputs))
        self._steps += 1
        self._lookahead.record_result(now, more_under_way=self._scheduler.steps_under_way > 0)

    def _close(self, request: Request, reason: Reason) -> None:
        del self._open[request.frontend, request.id]
        if reason != "later":
            self._metrics.record_finish(request, reason)
        if request.adapter:
            self._adapters.leave(request.adapter, time.monotonic())

    def _send_side_order(self) -> None:
        """One of those that workers carry out beside their steps, if there is any."""
        if order := self._grammars.next_order() or self._adapters.next_order(time.monotonic()):
            self.workers.send(order)
        if isinstance(order, DropAdapter):
            self._grammars.keep_texts({adapter.text_key for adapter in self._adapters.usable.values()})

    def _take_grammar(self, report: Prepared) -> None:
        for request in self._grammars.take(report):
            if report.fault:
                self._close(request, "error")
                output = failed_by_grammar(Output(request.id, []), report.fault)
                self._frontends.send(request.frontend, Outputs([output]))
            else:
                self._trials.add(request)

    def _announce_trial(self, request: Request) -> None:
        self._frontends.send(request.frontend, OnTrial(request.id))
        time.sleep(FLUSH_SECONDS)
