"""Finds a Ray cluster and joins it, or starts a private one."""

import contextlib
import logging
import os
import secrets
import signal
import socket
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

import ray

from cypris_engine.cluster.ray_start import LOOPBACK, quiet_ray
from cypris_proto.errors import StartupError

log = logging.getLogger(__name__)

ANSWER_SECONDS = 5
LEAVE_SECONDS = 4
LONGEST_TEMPORARY_PATH = 20  # Ray's sockets lie deep inside it, and their whole path is limited.
SMALLEST_OBJECT_STORE = 80 << 20  # Nothing of ours goes there.
QUIET = {"log_to_driver": False, "logging_level": logging.ERROR}
PRIVATE_TOKEN = secrets.token_hex()  # Ray reads it once in a process, which may start a cluster for each model.


@contextlib.contextmanager
def ray_session(ranks: int) -> Iterator[None]:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    on_sigterm = signal.getsignal(signal.SIGTERM)
    with contextlib.ExitStack() as stack:
        address = _find_cluster()
        try:
            if address:
                log.info("Joining the Ray cluster at %s.", address)
                ray.init(address, **QUIET)
            else:
                log.info("No Ray cluster was found, so a private one starts on this machine.")
                _start_private(stack.enter_context(_short_temporary_folder()), ranks)
        except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
            raise StartupError(f"cannot use Ray: {error.__cause__ or error}") from None
        finally:
            signal.signal(signal.SIGTERM, on_sigterm)  # Ray has set its own.
        stack.callback(_leave if address else ray.shutdown)
        yield


def _leave() -> None:
    """If the head is gone, Ray would wait for it without end."""
    giving_up = threading.Timer(LEAVE_SECONDS, os._exit, [1])
    giving_up.start()
    try:
        ray.shutdown()
    finally:
        giving_up.cancel()


def _find_cluster() -> str | None:
    """Left to itself, Ray would retry a dead address for minutes."""
    given = os.environ.get("RAY_ADDRESS", "")
    if given == "local":
        return None
    if "://" in given:
        raise StartupError(
            f"RAY_ADDRESS is {given}: run Cypris on a node of the cluster, and give the head's HOST:PORT"
        )
    if given not in ("", "auto"):
        if not _answers(given):
            raise StartupError(f"no Ray cluster answers at RAY_ADDRESS={given}: it must be the head's HOST:PORT")
        return given
    record = Path(os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR") or "/tmp", "ray", "ray_current_cluster")
    with contextlib.suppress(OSError):
        if _answers(last := record.read_text().strip()):  # The record outlives its cluster.
            return last
    return given or None


def _answers(address: str) -> bool:
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), ANSWER_SECONDS).close()
    except (OSError, ValueError, OverflowError):
        return False
    return True


def _short_temporary_folder() -> tempfile.TemporaryDirectory[str]:
    parent = None if len(os.fsencode(tempfile.gettempdir())) <= LONGEST_TEMPORARY_PATH else "/tmp"
    return tempfile.TemporaryDirectory(prefix="cypris-", dir=parent, ignore_cleanup_errors=True)


def _start_private(folder: str, ranks: int) -> None:
    """Its processes die with this one."""
    os.environ.pop("RAY_AUTH_TOKEN_PATH", None)
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=PRIVATE_TOKEN)
    with quiet_ray(LOOPBACK):
        ray.init(
            "local",
            num_cpus=ranks,
            object_store_memory=SMALLEST_OBJECT_STORE,
            include_dashboard=False,
            _temp_dir=folder,
            **QUIET,
        )
