"""Where the frontends listen, and where each replica does."""

import contextlib
import re
import socket
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from cypris_proto.config import HttpConfig, LinkConfig
from cypris_proto.errors import StartupError
from cypris_proto.launch import Endpoint
from cypris_proto.zmq_link import named_endpoint

_TCP = re.compile(r"tcp://(?P<host>.+):(?P<port>\d+|\*)", re.ASCII)
_THIS_MACHINE = {"0.0.0.0": "127.0.0.1", "*": "127.0.0.1", "[::]": "[::1]"}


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


def named_endpoints(link: LinkConfig, replicas: int) -> list[Endpoint]:
    """One address stands for all replicas: the others have the next ports, or sockets beside it."""
    given: Sequence[str | None] = link.addresses or [None]
    first, *others = dict.fromkeys(named_endpoint(address, link.engine_key) for address in given)
    return [first, *(others or (_beside(first, number) for number in range(1, replicas)))]


def _beside(first: Endpoint, number: int) -> Endpoint:
    if first.address.startswith("ipc://"):
        path = Path(first.address.removeprefix("ipc://"))
        return replace(first, address=f"ipc://{path.parent / f'{path.stem}-{number}{path.suffix}'}")
    if not (tcp := _TCP.fullmatch(first.address)):
        raise StartupError(f"--engine {first.address!r} is not tcp://HOST:PORT")
    if _wants_any_port(tcp):
        return first
    if (port := int(tcp["port"]) + number) > 65535:
        raise StartupError(f"replica {number} of --engine {first.address} would have port {port}: give a lower one")
    return replace(first, address=f"tcp://{tcp['host']}:{port}")


def _wants_any_port(tcp: re.Match[str]) -> bool:
    return tcp["port"] in ("*", "0")


def with_fixed_ports(endpoints: Sequence[Endpoint]) -> list[Endpoint]:
    """A free port is picked here and not by the engine, which has to come back on the same one."""
    fixed = []
    with contextlib.ExitStack() as taken:
        for endpoint in endpoints:
            if tcp := _TCP.fullmatch(endpoint.address):
                host, port = tcp["host"].replace("*", "0.0.0.0"), tcp["port"]
                if _wants_any_port(tcp):
                    (holder := taken.enter_context(socket.socket())).bind(("", 0))
                    port = holder.getsockname()[1]
                fixed.append(replace(endpoint, address=f"tcp://{host}:{port}"))
            else:
                fixed.append(endpoint)
    return fixed


def from_this_machine(endpoint: Endpoint) -> Endpoint:
    """How to reach an engine that listens on all interfaces."""
    if (tcp := _TCP.fullmatch(endpoint.address)) and (host := _THIS_MACHINE.get(tcp["host"])):
        return replace(endpoint, address=f"tcp://{host}:{tcp['port']}")
    return endpoint


def default_name(endpoint: Endpoint) -> str:
    """It outlasts restarts, and differs between machines that use one address, such as tcp://0.0.0.0:5555."""
    tcp = _TCP.fullmatch(endpoint.address)
    return f"{socket.gethostname()}:{tcp['port'] if tcp else endpoint.address.partition('://')[2]}"


def remove_dead_socket(endpoint: Endpoint) -> None:
    """That of an engine that was killed. One that another engine listens on stays."""
    path = Path(endpoint.address.removeprefix("ipc://"))
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as caller:
        if endpoint.address.startswith("ipc://") and path.is_socket():
            caller.setblocking(False)
            try:
                caller.connect(str(path))
            except ConnectionRefusedError:
                path.unlink()
