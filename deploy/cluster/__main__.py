"""`up FOLDER MODEL [OPTION...]` and `down FOLDER`. Going down needs only the standard library."""

import contextlib
import fcntl
import os
import shutil
import signal
import sys
from collections.abc import Iterator
from pathlib import Path

from deploy.cluster.control import start, stop
from deploy.cluster.state import Cluster, ClusterError, Folders, option_variables

INTERRUPTIONS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def up(folders: Folders, words: list[str]) -> None:
    cluster = Cluster.read(folders)
    if cluster and any(service.is_alive() for service in cluster.services):
        if cluster.words != words:
            raise ClusterError(f"a cluster with other options runs at {cluster.url}. To stop it: make down")
        if changed := [name for name, value in option_variables().items() if cluster.variables.get(name) != value]:
            raise ClusterError(f"a cluster with another {changed[0]} runs at {cluster.url}. To stop it: make down")
        _revive(cluster, folders)
    else:
        cluster = _start_afresh(folders, words)
    print(
        f"The cluster is ready at {cluster.url}\n"
        f"  Prometheus: {cluster.prometheus_url}\n"
        f"  Logs:       {folders.logs}\n"
        "  To stop it: make down"
    )


def _start_afresh(folders: Folders, words: list[str]) -> Cluster:
    from deploy.cluster.plan import plan_cluster

    _remove(folders)
    cluster = plan_cluster(words, folders)
    try:
        folders.logs.mkdir(0o700, exist_ok=True)
        for service in cluster.services:
            folders.log(service.name).write_text("")
        start(cluster, cluster.services, folders)
    except BaseException:
        _ignore_interruptions()
        stop(cluster.services, cluster.drain_seconds)
        shutil.rmtree(folders.running)
        raise
    return cluster


def _revive(cluster: Cluster, folders: Folders) -> None:
    """Start again what has died, and leave the rest alone."""
    dead = [service for service in cluster.services if not service.is_alive()]
    print(f"Starting again: {', '.join(service.name for service in dead)}." if dead else "It runs already.", flush=True)
    stop(dead, 0)
    try:
        start(cluster, dead, folders)
    except BaseException:
        _ignore_interruptions()
        stop(dead, 0)
        raise


def down(folders: Folders) -> None:
    print("The cluster has stopped." if _remove(folders) else "No cluster is running.")


def _remove(folders: Folders) -> bool:
    """Returns whether any of it was running."""
    was_running = False
    if cluster := Cluster.read(folders):
        was_running = any(process.is_alive() for service in cluster.services for process in service.processes)
        stop(cluster.services, cluster.drain_seconds)
    if cluster or folders.secret.exists():
        shutil.rmtree(folders.running)
    return was_running


def _ignore_interruptions() -> None:
    for number in INTERRUPTIONS:
        signal.signal(number, signal.SIG_IGN)


@contextlib.contextmanager
def _turn(folder: Path) -> Iterator[None]:
    """One command at a time."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            print("Waiting for another make cluster or make down to finish.", file=sys.stderr)
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield
    finally:
        os.close(lock)


def main(verb: str, folder: str, *words: str) -> None:
    for number in INTERRUPTIONS:
        if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            signal.signal(number, signal.default_int_handler)
    folders = Folders(top := Path(folder).absolute())
    try:
        with _turn(top):
            if verb == "up":
                up(folders, list(words))
            else:
                down(folders)
    except (ClusterError, OSError) as error:
        sys.exit(f"make {'cluster' if verb == 'up' else verb}: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main(*sys.argv[1:])
