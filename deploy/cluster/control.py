"""Starts and stops a cluster's services."""

import contextlib
import http.client
import os
import resource
import signal
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable
from functools import partial
from typing import TextIO

from deploy.cluster.processes import Process, outwait, with_descendants
from deploy.cluster.state import Cluster, ClusterError, Folders, Service

EXIT_SECONDS = 15
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def start(cluster: Cluster, services: list[Service], folders: Folders) -> None:
    """Returns when they serve, and meanwhile shows the engine's log. nginx and Prometheus wait for the model.

    An engine that runs already is not waited for: its model may have been unloaded.
    """
    _allow_many_files()
    # Every user can read a command line, and only its owner a process's environment.
    environment = os.environ | cluster.variables | {"CYPRIS_ENGINE_KEY": folders.secret.read_text()}
    awaits_model = any(service.name == "engine" for service in services)
    is_ready = partial(_is_ready, environment=environment, awaits_model=awaits_model)
    folders.log("engine").touch()
    with folders.log("engine").open(errors="replace") as progress:
        progress.seek(0, os.SEEK_END)
        for is_cypris in (True, False):
            stage = [service for service in services if service.is_cypris == is_cypris]
            for service in stage:
                _launch(service, folders, environment)
                cluster.write(folders)
            _await_readiness(stage, folders, progress, is_ready)
    for service in services:  # nginx's workers would outlive a master that is killed.
        service.processes = with_descendants(service.processes)
    cluster.write(folders)


def _allow_many_files() -> None:
    """If nginx may not have as many as it asks for, it keeps the soft limit, which is often 1024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _launch(service: Service, folders: Folders, environment: dict[str, str]) -> None:
    with folders.log(service.name).open("ab") as log:
        child = subprocess.Popen(
            service.command,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=environment if service.is_cypris else None,
            start_new_session=True,
        )
    service.processes = [Process.of(child.pid)]


def _await_readiness(
    services: list[Service], folders: Folders, progress: TextIO, is_ready: Callable[[Service], bool]
) -> None:
    """With no deadline, since a download may take any time."""
    while True:
        ready = all(map(is_ready, services))
        dead = next((service for service in services if not service.is_alive()), None)
        print(*filter(_is_progress, progress.readlines()), sep="", end="", file=sys.stderr, flush=True)
        if dead:
            log = folders.log(dead.name)
            if dead.name != "engine":
                print(*log.read_text(errors="replace").splitlines()[-10:], sep="\n", file=sys.stderr)
            raise ClusterError(f"{dead.name} did not start. Its log ends above, and is in {log}")
        if ready:
            return
        time.sleep(0.25)


def _is_progress(line: str) -> bool:
    """The engine ends by telling how to start a frontend, which has been done."""
    return not line.startswith(("The engine", "  cypris frontend"))


def _is_ready(service: Service, environment: dict[str, str], awaits_model: bool) -> bool:
    if service.probe:
        return subprocess.run(service.probe, env=environment, capture_output=True).returncode == 0
    url = service.live_url if service.live_url and not awaits_model else service.ready_url
    return url is not None and _answers(url)


def _answers(url: str) -> bool:
    try:
        DIRECT.open(url, timeout=2).close()
    except (OSError, http.client.HTTPException):
        return False
    return True


def stop(services: list[Service], drain_seconds: float) -> None:
    """First nginx and the frontends, which finish the open requests while the engine still serves."""
    outer = [service for service in services if service.name.startswith(("nginx", "frontend"))]
    for stage in (outer, [service for service in services if service not in outer]):
        everyone = with_descendants(process for service in stage for process in service.processes)
        for service in stage:
            for process in service.processes[:1] if service.is_alive() else service.processes:
                process.send(signal.SIGQUIT if service.name == "nginx" else signal.SIGTERM)
        outwait(everyone, drain_seconds + EXIT_SECONDS)
