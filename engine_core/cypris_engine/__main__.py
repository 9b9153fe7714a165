"""The engine core's process."""

import contextlib
import logging
import signal
import sys

from cypris_engine.core import Core
from cypris_engine.frontends.connections import Frontends
from cypris_engine.lifecycle import Lifecycle
from cypris_proto.engine_messages import STOPPED
from cypris_proto.launch import EngineLaunch
from cypris_proto.process import DRAIN_SIGNAL, Parent, run_child
from cypris_proto.zmq_link import bound_router

log = logging.getLogger(__name__)


def main(launch: EngineLaunch, parent: Parent) -> None:
    signal.signal(signal.SIGTERM, _exit_cleanly)
    with bound_router(launch.endpoint) as router, contextlib.ExitStack() as stack:
        core = Core(launch, Frontends(router), parent.beat)
        stack.callback(core.drain.close)
        lifecycle = stack.enter_context(contextlib.closing(Lifecycle(launch, core, parent.bequeath)))
        farewell: str | None = STOPPED
        try:
            signal.signal(DRAIN_SIGNAL, lambda *_: lifecycle.drain())
            lifecycle.start()
            parent.report_ready("ready")
            if verdict := lifecycle.run():
                farewell = verdict
                log.error("%s", verdict)
                parent.give_up(verdict)
                sys.exit(1)
        except Exception:
            if launch.most_restarts:
                farewell = None  # Frontends are to wait for its successor.
            raise
        finally:
            for number in (signal.SIGTERM, DRAIN_SIGNAL):
                signal.signal(number, signal.SIG_IGN)  # Nothing may interrupt the clean-up.
            if farewell:
                core.frontends.say_goodbye(farewell.encode(errors="replace").decode())


def _exit_cleanly(*_: object) -> None:
    sys.exit(0)


if __name__ == "__main__":
    run_child("engine", EngineLaunch, main)
