"""The core's loop, and all that outlives a model: the frontends' connections, the metrics and the stores."""

import contextlib
import logging
import math
import secrets
import socket
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import zmq

from cypris_engine.drain import Drain
from cypris_engine.frontends.connections import Asker, ChangeError, Frontends
from cypris_engine.frontends.heartbeat import Condition, Heartbeat
from cypris_engine.frontends.records import Records
from cypris_engine.metrics.collector import Metrics
from cypris_engine.ranks.node import Source
from cypris_engine.serving import Serving
from cypris_engine.start import model_names
from cypris_proto import engine_messages as messages
from cypris_proto.launch import EngineLaunch

NO_MODEL = "no model is loaded"
UNLOADED = "the model was unloaded"
PULSE_SECONDS = 0.5  # The least between two signs of life.

Absence = messages.NoModel | messages.Restarting

log = logging.getLogger(__name__)


class Switch(NamedTuple):
    asker: Asker
    change: messages.LoadModel | messages.UnloadModel


class Core:
    def __init__(self, launch: EngineLaunch, frontends: Frontends, pulse: Callable[[bool], None]) -> None:
        """`pulse` shows that the loop turns, and is told whether any request has succeeded."""
        self.frontends, self.drain = frontends, Drain()
        self.metrics = Metrics(launch.engine, model_names(launch)[0])
        self.serving: Serving | None = None
        self.absence: Absence | None = None  # Why there is none. During the first load, frontends just wait.
        self.switch: Switch | None = None  # Until it is done.
        self._identity = messages.Identity(launch.name, secrets.token_hex(4))
        self._records, self._heartbeat = Records(frontends, self.metrics), Heartbeat(frontends)
        self._pulse, self._pulsed_at, self._has_served = pulse, -math.inf, False

    def open(self, serving: Serving) -> None:
        self.serving, self.absence = serving, None
        self.metrics.watch(serving.gauges)
        for frontend in list(self.frontends.greeted):
            self.frontends.send(frontend, serving.greeter.welcome())

    def withdraw(self, absence: Absence) -> None:
        if self.serving:
            self.metrics.stop_watching()
        self.serving, self.absence = None, absence
        self.frontends.broadcast(absence)
        if isinstance(absence, messages.Restarting):
            self.frontends.fence()

    def serve(self) -> Switch | None:
        """Until an operator asks for a switch, or a drain is over."""
        workers = self.serving.workers if self.serving else None
        poller = self._poller(self.drain.source, *(workers.sources() if workers else []))
        while not self.switch:
            is_busy = bool(self.serving and self.serving.gauges.requests)
            if not (seconds := self.drain.seconds_left(is_busy, time.monotonic())):
                return None
            self._turn(poller, min(seconds, workers.seconds_to_look()) if workers else seconds)
        return self.switch

    @contextlib.contextmanager
    def answering(self) -> Iterator[None]:
        """Another thread takes the turns meanwhile. This one must start the workers, which die with their thread."""
        stop, closed_to_stop = socket.socketpair()

        def answer() -> None:
            poller = self._poller(stop.fileno())
            while stop.fileno() not in self._turn(poller):
                pass

        with stop, ThreadPoolExecutor(1) as pool, closed_to_stop:
            answering = pool.submit(answer)
            yield
        answering.result()

    def _poller(self, *sources: Source) -> zmq.Poller:
        poller = zmq.Poller()
        for source in (self.frontends.socket, *sources):
            poller.register(source, zmq.POLLIN)
        return poller

    def _turn(self, poller: zmq.Poller, longest: float = math.inf) -> dict[Source, int]:
        """Wait for at most so long, and handle what has come. Returns the sources that were readable."""
        seconds = min(longest, self._report(time.monotonic()), self.frontends.report_changes())
        ready = dict(poller.poll(0 if self.frontends.departed else math.ceil(1000 * seconds)))
        if self.frontends.socket in ready:
            for frontend, message in self.frontends.receive():
                self._handle(frontend, message)
        if departed := self.frontends.departed:
            if self.serving and (orphans := self.serving.drop(departed, "abort")):
                log.warning("A frontend has left; its %d requests are dropped.", orphans)
            departed.clear()
        if self.serving:
            self.serving.advance(ready)
        return ready

    def _report(self, now: float) -> float:
        """Returns the seconds until the next report is due."""
        serving, draining = self.serving, self.drain.has_begun
        if serving:
            condition = Condition(*serving.gauges.load(), serving.workers.is_stalled, draining)
        else:
            condition = Condition(draining=draining)
        self.metrics.is_stalled = condition.stalled
        self.metrics.is_ready = bool(serving) and not (condition.stalled or draining)
        has_first_success = not self._has_served and self.metrics.successes > 0
        if has_first_success or now - self._pulsed_at >= PULSE_SECONDS:
            self._pulsed_at, self._has_served = now, self.metrics.successes > 0
            self._pulse(self._has_served)
            self.metrics.roll_throughput(now)
        return self._heartbeat.beat(condition, now)

    def _handle(self, frontend: bytes, message: messages.ToEngine) -> None:
        serving = None if frontend in self.frontends.fenced else self.serving
        match message:
            case messages.Submit(request):
                self._heartbeat.count_submit(frontend, request)
                if serving:
                    serving.submit(frontend, request)
                elif isinstance(self.absence, messages.NoModel):
                    failure = messages.Output(request.id, [], finish="error", error=self.absence.reason)
                    self.frontends.send(frontend, messages.Outputs([failure]))
            case messages.Abort(ids, reason) if serving:
                for request_id in ids:
                    serving.abort(frontend, request_id, reason)
            case messages.HoldImage(image) if serving:
                serving.intake.hold_image(frontend, image)
            case messages.ReleaseImage(digest) if serving:
                serving.intake.release_image(frontend, digest)
            case messages.Abort() | messages.HoldImage() | messages.ReleaseImage():
                pass  # What they name went with the model.
            case messages.Hello(version):
                self._greet(frontend, version)
            case messages.Echo():
                self.frontends.take_echo(frontend, message)
            case messages.Admin(admin_id, change):
                try:
                    self._change(Asker(frontend, admin_id), change)
                except ChangeError as error:
                    self.frontends.conclude(Asker(frontend, admin_id), error)
            case _:
                self._records.handle(frontend, message)

    def _greet(self, frontend: bytes, version: int) -> None:
        if version != messages.PROTOCOL_VERSION:
            theirs = f"the engine speaks protocol {messages.PROTOCOL_VERSION} and this frontend {version}"
            self.frontends.send(frontend, messages.Goodbye(f"{theirs}: run the same release of Cypris on both"))
            return
        self.frontends.greet(frontend, self._identity)
        if greeting := self.serving.greeter.welcome() if self.serving else self.absence:
            self.frontends.send(frontend, greeting)
        self._heartbeat.hurry()

    def _change(self, asker: Asker, change: messages.Change) -> None:
        if isinstance(self.absence, messages.Restarting):
            raise ChangeError("the workers are being restarted: wait until that is done", "busy")
        if self.switch or not (self.serving or self.absence):
            raise ChangeError("a model is being loaded or unloaded: wait until that is done", "busy")
        if isinstance(change, messages.LoadModel):
            if self.serving:
                raise ChangeError("a model is loaded already: unload it first")
            if self.drain.has_begun:
                raise ChangeError("the engine is about to stop", "busy")
            self.switch = Switch(asker, change)
            self.withdraw(messages.NoModel("a model is being loaded"))
        elif not self.serving:
            raise ChangeError(NO_MODEL)
        elif isinstance(change, messages.UnloadModel):
            self.serving.give_up(UNLOADED)
            self.switch = Switch(asker, change)
            self.withdraw(messages.NoModel(UNLOADED))
        else:
            self.serving.adapter_changes.make(asker, change)
