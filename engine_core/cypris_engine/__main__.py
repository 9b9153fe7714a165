"""The engine core's process."""

import contextlib
import logging
import signal
import sys

import zmq

from cypris_engine.core import Core
from cypris_engine.frontends import Frontends
from cypris_engine.node import WorkerError
from cypris_proto.launch import EngineLaunch
from cypris_proto.process import Parent, run_child
from cypris_proto.zmq_link import bound_router

log = logging.getLogger(__name__)


def main(launch: EngineLaunch, parent: Parent) -> None:
    signal.signal(signal.SIGTERM, _unwind)
    with bound_router(launch.endpoint) as router, contextlib.closing(Core(launch, Frontends(router))) as core:
        try:
            core.start()
            address = router.getsockopt_string(zmq.LAST_ENDPOINT)
            parent.report_ready(f"The engine is ready. Serve it with:\n  cypris frontend --engine {address}")
            core.run()
        except WorkerError as error:
            log.error("%s", error)
            parent.last_words = str(error)
            core.say_goodbye(str(error))
            sys.exit(1)
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Nothing may interrupt the clean-up.


def _unwind(*_: object) -> None:
    sys.exit(0)


if __name__ == "__main__":
    run_child("engine", EngineLaunch, main)
