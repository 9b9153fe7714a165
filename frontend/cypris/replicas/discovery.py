"""A host's name stands for all of its addresses, as that of a headless Service does for its pods."""

import asyncio
import ipaddress
import re
import socket

from msgspec.structs import replace

from cypris_proto.launch import Endpoint

_HOST_AND_PORT = re.compile(r"tcp://([\w.-]+):(\d+)")


def is_name(endpoint: Endpoint) -> bool:
    if not (found := _HOST_AND_PORT.fullmatch(endpoint.address)):
        return False
    try:
        ipaddress.ip_address(found[1])
    except ValueError:
        return True
    return False


async def resolve(endpoint: Endpoint) -> list[Endpoint]:
    """A name that is not known has no addresses."""
    host, _, port = endpoint.address.removeprefix("tcp://").partition(":")
    return [replace(endpoint, address=f"tcp://{each}:{port}") for each in await asyncio.to_thread(look_up, host)]


def look_up(host: str) -> list[str]:
    """Of one family only, since the other would lead to the same engines."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return []
    addresses = sorted({str(address[0]) for *_, address in found})
    return [each for each in addresses if ":" not in each] or [f"[{each}]" for each in addresses]
