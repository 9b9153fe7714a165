"""The engine core's process."""

import gc
import logging
import signal
import sys

import zmq

from cypris_engine.core import Core
from cypris_engine.frontends import Frontends
from cypris_engine.memory_plan import plan_sizes
from cypris_engine.node import WorkerError
from cypris_engine.start import describe_model, load_model, started_workers
from cypris_engine.workers import Workers
from cypris_proto.launch import EngineLaunch
from cypris_proto.process import Parent, run_child
from cypris_proto.zmq_link import bound_router

log = logging.getLogger(__name__)


def main(launch: EngineLaunch, parent: Parent) -> None:
    signal.signal(signal.SIGTERM, _unwind)
    with bound_router(launch.endpoint) as router, started_workers(launch) as workers:
        core = None
        try:
            core = _start(launch, Frontends(router), workers)
            gc.freeze()
            address = router.getsockopt_string(zmq.LAST_ENDPOINT)
            parent.report_ready(f"The engine is ready. Serve it with:\n  cypris frontend --engine {address}")
            core.run()
        except WorkerError as error:
            log.error("%s", error)
            parent.last_words = str(error)
            if core:
                core.say_goodbye(str(error))
            sys.exit(1)
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Nothing may interrupt the clean-up.


def _start(launch: EngineLaunch, frontends: Frontends, workers: Workers) -> Core:
    model, text = describe_model(workers)
    log.info(
        "%s is a %s, run in %s on %s.", launch.model.model, model.architecture, model.dtype, model.ranks[0].device.name
    )
    if defaults := text.sampling_defaults:
        log.info("Sampling defaults from the model: %s", ", ".join(f"{k}={v:g}" for k, v in defaults.items()))
    sizes = plan_sizes(launch.engine, launch.parallel, model)
    load_model(workers, sizes)
    return Core(launch, model, text, sizes, frontends, workers)


def _unwind(*_: object) -> None:
    sys.exit(0)


if __name__ == "__main__":
    run_child("engine", EngineLaunch, main)
