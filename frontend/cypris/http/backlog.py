"""What a connection has yet to deliver. The transport's own figure is not enough to tell."""

import asyncio
import contextlib
import fcntl
import socket
import struct
import termios

_BYTES_ACKED = struct.Struct("120xQ")  # Of Linux's tcp_info.


def holds_bytes(transport: asyncio.Transport) -> bool:
    """In this process. TLS hides those that are encrypted already, but they wait only while the kernel has some too."""
    if transport.get_write_buffer_size():
        return True
    if transport.get_extra_info("sslcontext") and (link := transport.get_extra_info("socket")):
        with contextlib.suppress(OSError, ValueError):
            return any(fcntl.ioctl(link.fileno(), termios.TIOCOUTQ, bytes(4)))
    return False


def bytes_taken(transport: asyncio.Transport) -> int:
    """By the peer so far, or 0 if unknown. The transport's buffer shrinks only after a megabyte or so has gone."""
    if link := transport.get_extra_info("socket"):
        with contextlib.suppress(OSError, struct.error):
            return int(_BYTES_ACKED.unpack(link.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_ACKED.size))[0])
    return 0
