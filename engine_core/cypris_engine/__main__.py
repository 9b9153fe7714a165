"""The engine core's process."""

import contextlib
import logging
import signal
import sys

import zmq

from cypris_engine.core import Core
from cypris_engine.frontends import Frontends
from cypris_engine.lifecycle import Lifecycle
from cypris_engine.node import WorkerError
from cypris_proto.launch import EngineLaunch
from cypris_proto.process import DRAIN_SIGNAL, Parent, run_child
from cypris_proto.zmq_link import bound_router

STOPPED = "the engine has stopped"

log = logging.getLogger(__name__)


def main(launch: EngineLaunch, parent: Parent) -> None:
    signal.signal(signal.SIGTERM, _unwind)
    with bound_router(launch.endpoint) as router, contextlib.ExitStack() as stack:
        core = Core(launch, Frontends(router), parent.beat)
        stack.callback(core.drain.close)
        lifecycle = stack.enter_context(contextlib.closing(Lifecycle(launch, core, parent.bequeath)))
        farewell, is_ready = STOPPED, False
        try:
            signal.signal(DRAIN_SIGNAL, lambda *_: lifecycle.drain())
            lifecycle.start()
            is_ready, address = True, router.getsockopt_string(zmq.LAST_ENDPOINT)
            parent.report_ready(f"The engine is ready. Serve it with:\n  cypris frontend --engine {address}")
            lifecycle.run()
        except Exception as error:
            if is_ready and isinstance(error, WorkerError):
                parent.give_up(farewell := str(error))
            elif launch.most_restarts:
                farewell = ""  # Frontends are to wait for its successor.
            if isinstance(error, WorkerError):
                log.error("%s", error)
                parent.last_words = str(error)
                sys.exit(1)
            raise
        finally:
            for number in (signal.SIGTERM, DRAIN_SIGNAL):
                signal.signal(number, signal.SIG_IGN)  # Nothing may interrupt the clean-up.
            if farewell:
                core.frontends.say_goodbye(farewell.encode(errors="replace").decode())


def _unwind(*_: object) -> None:
    sys.exit(0)


if __name__ == "__main__":
    run_child("engine", EngineLaunch, main)
