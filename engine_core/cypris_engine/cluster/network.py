"""gloo and NCCL are told where to listen by an interface's name, and Ray knows a node by its address."""

import contextlib
import fcntl
import ipaddress
import socket
import struct
from collections.abc import Iterator
from pathlib import Path

Interface = ipaddress.IPv4Interface | ipaddress.IPv6Interface

SIOCGIFADDR, SIOCGIFNETMASK = 0x8915, 0x891B


def interface_of(host: str) -> str | None:
    """The one that has the address, or else its subnet."""
    address = ipaddress.ip_address(socket.getaddrinfo(host, None)[0][4][0])
    matches = [(own.ip != address, name) for name, own in _interfaces() if address in own.network]
    return min(matches)[1] if matches else None


def _interfaces() -> Iterator[tuple[str, Interface]]:
    with socket.socket(type=socket.SOCK_DGRAM) as asker:
        for _, name in socket.if_nameindex():
            request = struct.pack("40s", name.encode())
            with contextlib.suppress(OSError):  # It has no IPv4 address.
                ip, mask = (fcntl.ioctl(asker, query, request)[20:24] for query in (SIOCGIFADDR, SIOCGIFNETMASK))
                yield name, ipaddress.IPv4Interface((ip, socket.inet_ntoa(mask)))
    with contextlib.suppress(FileNotFoundError):
        for digits, _, prefix, *_, name in map(str.split, Path("/proc/net/if_inet6").read_text().splitlines()):
            yield name, ipaddress.IPv6Interface((int(digits, 16), int(prefix, 16)))
