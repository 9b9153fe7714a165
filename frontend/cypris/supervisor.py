"""Starts an engine, frontends or both, says when they are ready, and stops them together."""

import contextlib
import logging
import select
import signal
import socket
import time
from collections.abc import Iterator

from cypris_proto.config import HttpConfig
from cypris_proto.errors import StartupError
from cypris_proto.launch import EngineLaunch, FrontendLaunch
from cypris_proto.process import Child, stop_children

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

log = logging.getLogger(__name__)


def bind_listener(config: HttpConfig) -> socket.socket:
    """Bound now, so that a busy port fails before the model loads. All frontends accept from this one socket."""
    if config.ssl_keyfile and not config.ssl_certfile:
        raise StartupError("--ssl-keyfile needs --ssl-certfile")
    try:
        family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
        listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((config.host, config.port))
    except (OSError, UnicodeError) as error:
        raise StartupError(f"cannot listen on {config.host}:{config.port} (see --host and --port): {error}") from None
    return listener


def supervise(engine: EngineLaunch | None, frontend: FrontendLaunch | None) -> int:
    """Returns the exit status: 0 when told to stop, 1 when any process has died."""
    engines: list[Child] = []
    frontends: list[Child] = []
    with _stop_requests() as stop_request:
        try:
            if engine:
                engines.append(Child("engine", "cypris_engine", engine))
            if frontend:
                with socket.socket(fileno=frontend.listener_fd):
                    for _ in range(frontend.http.frontends):
                        frontends.append(Child("frontend", "cypris.http", frontend, [frontend.listener_fd]))
            return _watch(engines + frontends, stop_request)
        finally:
            stop_children(frontends)  # First, so that they end their open requests with a proper error.
            stop_children(engines)


def _watch(children: list[Child], stop_request: socket.socket) -> int:
    started, reports = time.monotonic(), {}
    while True:
        readable, _, _ = select.select([stop_request.fileno(), *map(Child.fileno, children)], [], [])
        if stop_request.fileno() in readable:
            log.info("Stopping.")
            return 0
        for child in (child for child in children if child.fileno() in readable):
            if not child.listen():
                log.error("Stopping, because %s.", child.obituary())
                return 1
            if child.report is None or child in reports:
                continue
            reports[child] = child.report
            if len(reports) == len(children):
                log.info("Start-up took %.1f s.", time.monotonic() - started)
                print(reports[children[-1]], flush=True)


@contextlib.contextmanager
def _stop_requests() -> Iterator[socket.socket]:
    """A socket that turns readable on a stop signal. Nothing is raised, so a second Ctrl-C cannot cut the clean-up."""
    reader, writer = socket.socketpair()
    with reader, writer:
        writer.setblocking(False)
        signal.set_wakeup_fd(writer.fileno())
        for number in STOP_SIGNALS:
            if not (number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN):  # As under nohup.
                signal.signal(number, lambda *_: None)
        try:
            yield reader
        finally:
            signal.set_wakeup_fd(-1)
