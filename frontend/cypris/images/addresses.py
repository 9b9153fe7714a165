"""Where a client may make the server fetch an image from."""

import contextlib
from collections.abc import Iterable
from ipaddress import IPv4Address, IPv6Address, IPv6Network, ip_address

Address = IPv4Address | IPv6Address

_CARRY_IPV4 = (IPv6Network("::ffff:0:0/96"), IPv6Network("64:ff9b::/96"))  # In their last 32 bits.
_GLOBAL_UNICAST = IPv6Network("2000::/3")


class AllowedHosts:
    """The operator's list: names, *.names, addresses, or * for every public host."""

    def __init__(self, entries: Iterable[str]) -> None:
        self._names = {_plain(entry) for entry in entries}
        self._addresses = set(filter(None, map(_address, self._names)))

    def __bool__(self) -> bool:
        return bool(self._names)

    def has_host(self, host: str) -> bool:
        """A name must also resolve to an address that `may_reach` passes."""
        host = _plain(host)
        if ":" in host or host.replace(".", "").isdigit():  # HTTP clients connect to these without resolving them.
            return _address(host) in self._addresses or ("*" in self._names and self.may_reach(host))
        endings = tuple(name[1:] for name in self._names if name.startswith("*"))
        return bool(host) and (host in self._names or host.endswith(endings))

    def may_reach(self, written: str) -> bool:
        if not (address := _address(written)):
            return False
        return address in self._addresses or _is_public(address) or (address.is_loopback and "localhost" in self._names)


def _plain(host: str) -> str:
    host = host.lower().strip("[]").removesuffix(".")
    with contextlib.suppress(UnicodeError):
        return host.encode("idna").decode()
    return host


def _address(written: str) -> Address | None:
    try:
        address = ip_address(written)
    except ValueError:
        return None
    return IPv4Address(address.packed[-4:]) if any(address in network for network in _CARRY_IPV4) else address


def _is_public(address: Address) -> bool:
    if isinstance(address, IPv6Address) and (address not in _GLOBAL_UNICAST or address.sixtofour or address.teredo):
        return False
    return address.is_global and not address.is_multicast
