"""The core's loop, and all that outlives a model: the frontends' connections, the metrics and the stores."""

import contextlib
import gc
import itertools
import logging
import math
import socket
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import zmq

from cypris_engine.frontends import Asker, ChangeError, Frontends
from cypris_engine.metrics import THROUGHPUT_SECONDS, Metrics
from cypris_engine.node import Source, WorkerError
from cypris_engine.records import Records
from cypris_engine.serving import Serving
from cypris_engine.start import start_model, started_workers
from cypris_proto import engine_messages as messages
from cypris_proto.errors import StartupError
from cypris_proto.launch import EngineLaunch

UNLOADED, LOADING, NO_MODEL = "the model was unloaded", "a model is being loaded", "no model is loaded"

Switch = tuple[Asker, messages.LoadModel | messages.UnloadModel]

log = logging.getLogger(__name__)


class Core:
    def __init__(self, launch: EngineLaunch, frontends: Frontends) -> None:
        self._launch, self._frontends = launch, frontends
        self._metrics = Metrics(launch.engine)
        self._records = Records(frontends, self._metrics)
        self._adapter_ids = itertools.count(1)
        self._workers = contextlib.ExitStack()
        self._serving: Serving | None = None
        self._absence = LOADING  # Why there is none.
        self._switch: Switch | None = None  # Until it is done.

    def start(self) -> None:
        """Load the first model. Frontends get no answer until then."""
        self._open(self._load(self._launch))

    def run(self) -> None:
        while True:
            asker, change = self._serve()
            fault = None
            if isinstance(change, messages.LoadModel):
                fault = self._load_another(change)
            else:
                self._stop_workers()
            self._switch = None
            self._frontends.conclude(asker, fault)

    def say_goodbye(self, reason: str) -> None:
        """Tell those with open requests why the engine is going away."""
        for frontend in self._serving.busy_frontends() if self._serving else ():
            self._frontends.send(frontend, messages.Goodbye(reason))

    def close(self) -> None:
        self._workers.close()

    def _serve(self) -> Switch:
        workers = self._serving.workers if self._serving else None
        poller = self._poller(*(workers.sources() if workers else []))
        while not self._switch:
            self._turn(poller, workers.seconds_to_look() if workers else math.inf)
        return self._switch

    def _poller(self, *sources: Source) -> zmq.Poller:
        poller = zmq.Poller()
        for source in (self._frontends.socket, *sources):
            poller.register(source, zmq.POLLIN)
        return poller

    def _turn(self, poller: zmq.Poller, longest: float = math.inf) -> dict[Source, int]:
        ready = dict(poller.poll(math.ceil(1000 * min(THROUGHPUT_SECONDS, longest, self._frontends.settle()))))
        if self._frontends.socket in ready:
            for frontend, message in self._frontends.receive():
                self._handle(frontend, message)
        if self._serving:
            self._serving.advance(ready)
        if departed := self._frontends.departed:
            if self._serving and (orphans := self._serving.drop(departed, "abort")):
                log.warning("A frontend has left; its %d requests are dropped.", orphans)
            departed.clear()
        self._metrics.roll_throughput(time.monotonic())
        return ready

    def _handle(self, frontend: bytes, message: messages.ToEngine) -> None:
        serving = self._serving
        match message:
            case messages.Submit(request):
                if serving:
                    serving.submit(frontend, request)
                else:
                    self._frontends.fail(frontend, request.id, self._absence)
            case messages.Abort(ids, reason) if serving:
                for request_id in ids:
                    serving.abort(frontend, request_id, reason)
            case messages.HoldImage(image) if serving:
                serving.hold(frontend, image)
            case messages.ReleaseImage(digest) if serving:
                serving.release(frontend, digest)
            case messages.Abort() | messages.HoldImage() | messages.ReleaseImage():
                pass  # What they name went with the model.
            case messages.Hello(messages.PROTOCOL_VERSION):
                self._frontends.greet(frontend, serving.welcome() if serving else messages.NoModel(self._absence))
            case messages.Hello(version):
                theirs = f"the engine speaks protocol {messages.PROTOCOL_VERSION} and this frontend {version}"
                self._frontends.send(frontend, messages.Goodbye(f"{theirs}: run the same release of Cypris on both"))
            case messages.Echo():
                self._frontends.take_echo(frontend, message)
            case messages.Admin(admin_id, change):
                try:
                    self._change(Asker(frontend, admin_id), change)
                except ChangeError as error:
                    self._frontends.conclude(Asker(frontend, admin_id), error)
            case _:
                self._records.handle(frontend, message)

    def _change(self, asker: Asker, change: messages.Change) -> None:
        if self._switch:
            raise ChangeError("a model is being loaded or unloaded: wait until that is done", "busy")
        if isinstance(change, messages.LoadModel):
            if self._serving:
                raise ChangeError("a model is loaded already: unload it first")
            self._switch = asker, change
            self._announce(LOADING)
        elif not self._serving:
            raise ChangeError(NO_MODEL)
        elif isinstance(change, messages.UnloadModel):
            self._serving.give_up(UNLOADED)
            self._metrics.look_away()
            self._serving, self._switch = None, (asker, change)
            self._announce(UNLOADED)
        else:
            self._serving.change_adapter(asker, change)

    def _announce(self, absence: str) -> None:
        self._absence = absence
        self._frontends.broadcast(messages.NoModel(absence))

    def _load(self, launch: EngineLaunch) -> Serving:
        workers = self._workers.enter_context(started_workers(launch))
        return Serving(start_model(launch, workers, self._adapter_ids), self._frontends, self._metrics)

    def _open(self, serving: Serving) -> None:
        self._serving = serving
        self._metrics.watch(serving.gauges)
        gc.freeze()
        for frontend in list(self._frontends.greeted):
            self._frontends.send(frontend, serving.welcome())

    def _load_another(self, change: messages.LoadModel) -> ChangeError | None:
        log.info("Loading %r.", change.model.model)
        try:
            with self._answering():
                serving = self._load(self._launch.with_model(change.model, change.engine, change.parallel))
        except Exception as error:
            is_expected = isinstance(error, StartupError | WorkerError)
            fault = str(error) if is_expected else f"{type(error).__name__}: {error}"
            log.error("The model was not loaded: %s", fault, exc_info=not is_expected)
            self._stop_workers()
            self._announce(NO_MODEL)
            return ChangeError(fault.encode(errors="replace").decode())
        self._open(serving)
        log.info("The engine is ready.")
        return None

    def _stop_workers(self) -> None:
        with self._answering():
            self._workers.close()
        gc.unfreeze()
        log.info("No model is loaded.")

    @contextlib.contextmanager
    def _answering(self) -> Iterator[None]:
        """Another thread takes the turns meanwhile. This one must start the workers, which die with their thread."""
        bell, rope = socket.socketpair()

        def answer() -> None:
            poller = self._poller(bell.fileno())
            while bell.fileno() not in self._turn(poller):
                pass

        with bell, ThreadPoolExecutor(1) as pool, rope:
            answering = pool.submit(answer)
            yield
        answering.result()
