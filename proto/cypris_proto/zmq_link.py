"""The ZMQ sockets between frontends (DEALER) and the engine core (ROUTER).

An ipc:// endpoint is protected by file permissions. A tcp:// endpoint uses CURVE, with both key pairs
derived from one shared secret.
"""

import contextlib
import functools
import hashlib
import os
import shutil
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import zmq
from zmq.auth.thread import ThreadAuthenticator
from zmq.utils import z85

from cypris_proto.errors import StartupError
from cypris_proto.launch import Endpoint

_HEARTBEAT_MS = 2_000
_SILENCE_MS = 10_000  # A TCP peer that answers no heartbeat for this long counts as gone.
_LINGER_MS = 500


def named_endpoint(address: str | None, key: str | None) -> Endpoint:
    """Check an operator's address. With none, one user's engine and frontends meet at a fixed socket."""
    if address is None:
        runtime = os.environ.get("XDG_RUNTIME_DIR") or tempfile.gettempdir()
        return Endpoint(f"ipc://{runtime}/cypris-{os.getuid()}/engine.sock", key)
    if address.startswith("ipc://"):
        return Endpoint(f"ipc://{os.path.abspath(address.removeprefix('ipc://'))}", key)
    if not address.startswith("tcp://"):
        raise StartupError(f"--engine {address!r} is neither ipc://PATH nor tcp://HOST:PORT")
    if key is None:
        raise StartupError("a tcp:// engine needs a secret: set CYPRIS_ENGINE_KEY for the engine and each frontend")
    return Endpoint(address, key)


def temporary_endpoint() -> Endpoint:
    parent = tempfile.gettempdir()
    if len(os.fsencode(parent)) > zmq.IPC_PATH_MAX_LEN - 32:  # A socket's whole path is limited.
        parent = "/tmp"
    return Endpoint(f"ipc://{tempfile.mkdtemp(prefix='cypris-', dir=parent)}/engine.sock", temporary=True)


def remove_temporary_folder(endpoint: Endpoint) -> None:
    for folder in endpoint.temporary_folders():
        shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def bound_router(endpoint: Endpoint) -> Iterator[zmq.Socket[bytes]]:
    """The engine's socket. Sending to a frontend that has left raises EHOSTUNREACH."""
    path = _socket_path(endpoint)
    if path:
        _require_private(path.parent, create=not endpoint.temporary)
        _require_unused(path)
    with contextlib.ExitStack() as stack:
        context = stack.enter_context(zmq.Context())
        router = stack.enter_context(context.socket(zmq.ROUTER))
        router.router_mandatory = True
        _configure(router, endpoint, "engine")
        if endpoint.key:
            router.curve_server = True
            authenticator = ThreadAuthenticator(context)
            authenticator.start()
            stack.callback(authenticator.stop)
            authenticator.configure_curve_callback("*", _OnlyKey(_key_pair(endpoint.key, "frontend")[0]))
        umask = os.umask(0o177)
        try:
            router.bind(endpoint.address)
        except zmq.ZMQError as error:
            raise StartupError(f"cannot listen on {endpoint.address}: {error}") from None
        finally:
            os.umask(umask)
        if path:
            stack.callback(path.unlink, missing_ok=True)
        yield router


def connect_dealer(dealer: zmq.Socket[Any], endpoint: Endpoint) -> None:
    """Connect a frontend's socket. ZMQ keeps trying in the background until the engine is there."""
    if path := _socket_path(endpoint):
        _require_private(path.parent, create=not endpoint.temporary)
    _configure(dealer, endpoint, "frontend")
    if endpoint.key:
        dealer.curve_serverkey = _key_pair(endpoint.key, "engine")[0]
    try:
        dealer.connect(endpoint.address)
    except zmq.ZMQError as error:
        raise StartupError(f"cannot connect to {endpoint.address}: {error}") from None


def _configure(peer: zmq.Socket[Any], endpoint: Endpoint, role: str) -> None:
    # Without high-water marks no send blocks or drops. The open requests bound what can be queued.
    peer.sndhwm = peer.rcvhwm = 0
    peer.linger = _LINGER_MS
    if endpoint.address.startswith("tcp://"):
        peer.ipv6 = "[" in endpoint.address
        peer.heartbeat_ivl, peer.heartbeat_timeout = _HEARTBEAT_MS, _SILENCE_MS
    if endpoint.key:
        peer.curve_publickey, peer.curve_secretkey = _key_pair(endpoint.key, role)


@functools.lru_cache(maxsize=16)  # It takes tens of milliseconds, and a frontend connects on its event loop.
def _key_pair(secret: str, role: str) -> tuple[bytes, bytes]:
    seed = hashlib.scrypt(os.fsencode(secret), salt=f"cypris {role}".encode(), n=2**14, r=8, p=1, dklen=32)
    private: bytes = z85.encode(seed)
    return zmq.curve_public(private), private


class _OnlyKey:
    """The credentials provider that ZMQ's authenticator asks."""

    def __init__(self, public_key: bytes) -> None:
        self._public_key = public_key

    def callback(self, domain: str, key: bytes) -> bool:
        return key == self._public_key


def _socket_path(endpoint: Endpoint) -> Path | None:
    return Path(endpoint.address.removeprefix("ipc://")) if endpoint.address.startswith("ipc://") else None


def _require_private(folder: Path, create: bool = True) -> None:
    try:
        if create:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except OSError as error:
        raise StartupError(f"cannot use {folder} for the engine's socket: {error.strerror}") from None
    if status.st_uid != os.getuid() or status.st_mode & 0o022:
        raise StartupError(f"other users can write to {folder}: put the engine's socket in a folder of your own")


def _require_unused(path: Path) -> None:
    """ZMQ would silently replace whatever is at the path."""
    if path.exists() and not path.is_socket():
        raise StartupError(f"{path} exists and is not a socket")
    with socket.socket(socket.AF_UNIX) as probe:
        if path.exists() and probe.connect_ex(str(path)) == 0:
            raise StartupError(f"another engine is listening on {path}: choose another --engine address")
