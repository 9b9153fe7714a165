"""Which model the core serves: the first, those that operators switch to, and the same again after a crash."""

import contextlib
import gc
import itertools
import logging
import sys
import time
from collections.abc import Callable

from msgspec.structs import replace

from cypris_engine.adapters.decrees import Decrees
from cypris_engine.core import NO_MODEL, Core, Switch
from cypris_engine.frontends.connections import Asker, ChangeError
from cypris_engine.ranks.node import WorkerError
from cypris_engine.ranks.restarts import Life, Restarts
from cypris_engine.serving import Serving
from cypris_engine.start import Started, restart_model, start_model, started_workers
from cypris_proto import engine_messages as messages
from cypris_proto.errors import StartupError
from cypris_proto.launch import EngineLaunch

log = logging.getLogger(__name__)


class Lifecycle:
    def __init__(self, launch: EngineLaunch, core: Core, bequeath: Callable[[EngineLaunch], None]) -> None:
        self._launch, self._core, self._bequeath = launch, core, bequeath
        self._adapter_ids, self._decrees = itertools.count(1), Decrees()
        self._restarts = Restarts(launch.most_restarts)
        self._workers = contextlib.ExitStack()

    def start(self) -> None:
        if isinstance(switch := self._launch.switch, messages.UnloadModel):
            self._core.withdraw(messages.NoModel(NO_MODEL))
            return
        try:
            self._load(self._launch_for(switch) if switch else self._launch)
        except WorkerError as error:
            raise StartupError(str(error)) from None

    def run(self) -> str | None:
        """Until a drain is over, or it gives the workers up. It then returns why."""
        while event := self._serve():
            if isinstance(event, Switch):
                self._make_switch(event.asker, event.change)
            elif verdict := self._restart(event):
                return verdict
        return None

    def drain(self) -> None:
        """For a signal's handler. No request waits for a model that is loaded for the first time."""
        core = self._core
        is_starting = not (core.serving or core.absence)
        if is_starting or (core.switch and isinstance(core.switch.change, messages.LoadModel)):
            sys.exit(0)
        core.drain.begin(time.monotonic())

    def close(self) -> None:
        self._workers.close()

    def _serve(self) -> Switch | str | None:
        """A loss gives only its cause, since the traceback would keep all that was served alive."""
        try:
            return self._core.serve()
        except WorkerError as error:
            return str(error)

    def _launch_for(self, change: messages.LoadModel) -> EngineLaunch:
        return self._launch.with_model(change.model, change.engine, change.parallel)

    def _load(self, launch: EngineLaunch) -> None:
        with self._core.answering():
            started = start_model(launch, self._workers.enter_context(started_workers(launch)), self._adapter_ids)
        self._decrees, self._restarts = Decrees(), Restarts(launch.most_restarts)
        self._open(started)

    def _open(self, started: Started) -> None:
        serving = Serving(started, self._core.frontends, self._core.metrics, self._decrees)
        gc.freeze()
        self._core.open(serving)

    def _make_switch(self, asker: Asker, change: messages.LoadModel | messages.UnloadModel) -> None:
        fault = self._load_another(change) if isinstance(change, messages.LoadModel) else None
        if not fault:
            self._bequeath(replace(self._launch, switch=change))
        if not self._core.serving:
            self._stop_workers()
            log.info("No model is loaded.")
        if fault:
            self._core.withdraw(messages.NoModel(NO_MODEL))
        self._core.switch = None
        self._core.frontends.conclude(asker, fault)

    def _load_another(self, change: messages.LoadModel) -> ChangeError | None:
        log.info("Loading %r.", change.model.model)
        try:
            self._load(self._launch_for(change))
        except Exception as error:
            log.error("The model was not loaded: %s", _explain(error), exc_info=not _is_expected(error))
            return ChangeError(_explain(error))
        log.info("The engine is ready.")
        return None

    def _restart(self, cause: str) -> str | None:
        """Returns why it gives up, if it does."""
        core = self._core
        assert core.serving
        earlier, life, pause = core.serving.started, core.serving.life(), 0.0
        core.serving.adapter_changes.give_up(ChangeError(f"the workers were lost: {cause}", "busy"))
        while self._restarts.may_follow(life):
            log.warning("Restarting the workers: %s", cause)
            core.metrics.worker_restarts += 1
            core.withdraw(messages.Restarting(cause))
            self._stop_workers()
            try:
                started = self._reload(earlier, pause)
            except Exception as error:
                if not _is_expected(error):
                    log.exception("The restart failed.")
                cause, life, pause = _explain(error), Life(), self._restarts.pause_seconds
                continue
            self._open(started)
            core.drain.expect_requests(time.monotonic())
            log.info("The workers are back.")
            return None
        return self._restarts.verdict(cause)

    def _reload(self, earlier: Started, pause: float) -> Started:
        with self._core.answering():
            time.sleep(pause)
            workers = self._workers.enter_context(started_workers(earlier.launch))
            return restart_model(earlier, workers, self._adapter_ids)

    def _stop_workers(self) -> None:
        with self._core.answering():
            self._workers.close()
        gc.unfreeze()
        gc.collect()  # Or the next freeze would keep it all.


def _is_expected(error: Exception) -> bool:
    return isinstance(error, StartupError | WorkerError)


def _explain(error: Exception) -> str:
    words = str(error) if _is_expected(error) else f"{type(error).__name__}: {error}"
    return words.encode(errors="replace").decode()
