"""Turns the words of `cypris run` into the command lines and files of a cluster."""

import argparse
import contextlib
import os
import re
import secrets
import shutil
import socket
import sys
from collections.abc import Iterable
from pathlib import Path

from cypris.cli.engine_options import ENGINE_GROUPS, read_replicas
from cypris.cli.flags import flags_of, read_group
from cypris.cli.legacy import FOREIGN
from cypris.cli.parsing import RUN_GROUPS, parse
from cypris_proto.config import HttpConfig, LinkConfig, Options, ServiceConfig
from cypris_proto.errors import StartupError
from deploy.cluster.state import Cluster, ClusterError, Folders, Service

DEPLOY = Path(__file__).parents[1]
FRONTENDS = 3
LOOPBACK = "127.0.0.1"
CYPRIS = (sys.executable, "-P", "-m", "cypris")


def plan_cluster(words: list[str], folders: Folders) -> Cluster:
    """Whatever can be refused is refused before any file is written."""
    nginx, prometheus = find_programs("nginx", "prometheus")
    http, replicas, drain_seconds = _read_options(words)
    with contextlib.ExitStack() as held:
        ports = _Ports(held)
        port = ports.require(http.host, http.port)
        monitor = f"{LOOPBACK}:{ports.prefer(port + 1)}"
        frontend_ports = [ports.any() for _ in range(FRONTENDS)]
        link = [f"--engine=tcp://{LOOPBACK}:{ports.first_of(replicas)}", f"--data-parallel-size={replicas}"]
    balancer = _address({"0.0.0.0": LOOPBACK, "::": "::1"}.get(http.host, http.host), port)
    _write_files(folders, _address(http.host, port), balancer, frontend_ports)

    for_engine, for_frontends = share_out(words)
    probe = [*CYPRIS, "probe", "--ready", *link]
    services = [Service("engine", [*CYPRIS, "engine", *for_engine, *link], probe=probe, is_cypris=True)]
    for number, own in enumerate(frontend_ports, 1):
        command = [*CYPRIS, "frontend", *for_frontends, *link, f"--host={LOOPBACK}", f"--port={own}"]
        services.append(Service(f"frontend-{number}", command, *_health_urls(f"{LOOPBACK}:{own}"), is_cypris=True))
    here = folders.running
    command = [nginx, "-p", str(here), "-e", "stderr", "-c", str(here / "nginx.conf")]
    services.append(Service("nginx", command, *_health_urls(balancer)))
    command = [prometheus, f"--config.file={here / 'prometheus.yml'}", f"--storage.tsdb.path={here / 'samples'}"]
    services.append(Service("prometheus", [*command, f"--web.listen-address={monitor}"], f"http://{monitor}/-/ready"))
    return Cluster(words, f"http://{balancer}", f"http://{monitor}", drain_seconds, services)


def find_programs(*names: str) -> list[str]:
    """Debian keeps nginx off the PATH of all users but root."""
    path = os.pathsep.join([os.environ.get("PATH", os.defpath), "/usr/local/sbin", "/usr/sbin"])
    found = {name: shutil.which(name, path=path) or "" for name in names}
    if missing := [name for name in names if not found[name]]:
        raise ClusterError(
            f"{' and '.join(missing)} must be installed. On Debian or Ubuntu: sudo apt-get install {' '.join(missing)}"
        )
    return list(found.values())


def _read_options(words: list[str]) -> tuple[HttpConfig, int, float]:
    try:
        arguments = parse(argparse.ArgumentParser("make cluster", allow_abbrev=False), words, RUN_GROUPS)
        http, link = read_group(arguments, HttpConfig), read_group(arguments, LinkConfig)
        replicas, service = read_replicas(arguments), read_group(arguments, ServiceConfig)
    except StartupError as error:
        raise ClusterError(str(error)) from None
    if http.ssl_certfile:
        raise ClusterError("nginx speaks to the frontends without TLS: put the certificate into a proxy in front")
    if link.engine or arguments.engine_key:
        raise ClusterError("the cluster makes its own --engine and --engine-key")
    return http, replicas.data_parallel_size, service.drain_timeout


def share_out(words: list[str]) -> tuple[list[str], list[str]]:
    """The engine's words and the frontends'. The model comes first. Flags such as --log-format go to both."""
    only_engine = _spellings(ENGINE_GROUPS) | {flag.spelling for flag in FOREIGN} | {"--engine-name"}
    only_frontends = _spellings([HttpConfig])
    for_engine: list[str] = []
    for_frontends: list[str] = []
    takers = [for_engine]
    for word in words:
        if re.match(r"--?[A-Za-z][\w-]*(=|$)", word):
            name = word.partition("=")[0].replace("_", "-")
            names = {name, name.replace("--no-", "--", 1)}
            takers = [for_engine] * names.isdisjoint(only_frontends) + [for_frontends] * names.isdisjoint(only_engine)
        for taker in takers:
            taker.append(word)
    return for_engine, for_frontends


def _spellings(groups: Iterable[type[Options]]) -> set[str]:
    return {spelling for group in groups for flag in flags_of(group) for spelling in flag.spellings}


def _address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _health_urls(address: str) -> tuple[str, str]:
    return f"http://{address}/health/ready", f"http://{address}/health/live"


def _write_files(folders: Folders, listen: str, balancer: str, frontend_ports: list[int]) -> None:
    folders.running.mkdir(0o700)
    folders.secret.touch(0o600)
    folders.secret.write_text(secrets.token_hex(32))
    for shared in ("nginx/nginx.conf", "prometheus/prometheus.yml", "prometheus/alerts.yml"):
        shutil.copy(DEPLOY / shared, folders.running)
    own = {
        "listen.conf": f"listen {listen} backlog=4096;\n",
        "frontends.conf": "".join(f"server {LOOPBACK}:{port} max_fails=0;\n" for port in frontend_ports),
        "targets.yml": f'- targets: ["{balancer}"]\n',
    }
    for name, text in own.items():
        (folders.running / name).write_text(text)


class _Ports:
    """Each is held until all are chosen, so that none is chosen twice."""

    def __init__(self, held: contextlib.ExitStack) -> None:
        self._held = held

    def require(self, host: str, port: int) -> int:
        try:
            return self._hold(host, port)
        except (OSError, UnicodeError) as error:
            raise ClusterError(f"cannot listen on {_address(host, port)} (see PORT): {error}") from None

    def prefer(self, port: int) -> int:
        try:
            return self._hold(LOOPBACK, port)
        except (OSError, OverflowError):
            return self.any()

    def any(self) -> int:
        return self._hold(LOOPBACK, 0)

    def first_of(self, count: int) -> int:
        """So many in a row."""
        while True:
            first = self.any()
            with contextlib.suppress(OSError, OverflowError):
                for port in range(first + 1, first + count):
                    self._hold(LOOPBACK, port)
                return first

    def _hold(self, host: str, port: int) -> int:
        listener = self._held.enter_context(socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET))
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
        listener.listen()
        return int(listener.getsockname()[1])
