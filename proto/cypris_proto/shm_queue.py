"""A broadcast queue in shared memory: one writer, any number of readers, each sees every message.

Payloads lie in a ring of slots. Each reader also has a Unix socket to the writer, which carries a
short notice per message and one byte back when the slot is free again. The socket is what makes the
queue safe: both sides block on it instead of spinning, it orders the memory accesses, it can be
polled, and it ends when a peer dies. The memory has no name, so it vanishes with its last user.
"""

import contextlib
import mmap
import os
import socket
import struct
from typing import Any, BinaryIO, Generic, TypeVar

import msgspec

Message = TypeVar("Message")

_NOTICE = struct.Struct("=QQ")  # First the ring's slots and slot size, then each message's slot and size.


class PeerGoneError(Exception):
    """The process at the other end has closed the queue or died."""

    def __init__(self, peer: int = 0) -> None:
        super().__init__(f"peer {peer} of the queue is gone")


class QueueWriter(Generic[Message]):
    def __init__(self, readers: list[socket.socket], slots: int = 8, slot_bytes: int = 1 << 20) -> None:
        self._readers = readers
        self._slots, self._slot_bytes = slots, slot_bytes
        self._free_slots = [slots] * len(readers)
        self._next_slot = 0
        self._encode = msgspec.msgpack.Encoder().encode
        with _anonymous_file() as ring:
            os.posix_fallocate(ring.fileno(), 0, slots * slot_bytes)  # Fail now, not with SIGBUS later.
            self._ring = mmap.mmap(ring.fileno(), 0)
            with contextlib.suppress(PeerGoneError):  # The first `send` reports it, where callers expect that.
                self._notify(slots, slot_bytes, ring.fileno())

    def send(self, message: Message) -> None:
        """Blocks only while some reader is a whole ring behind."""
        payload = self._encode(message)
        slot = self._claim_slot()
        if len(payload) <= self._slot_bytes:
            start = slot * self._slot_bytes
            self._ring[start : start + len(payload)] = payload
            self._notify(slot, len(payload))
            return
        # An oversized message gets memory of its own, so that any message takes exactly one slot.
        with _anonymous_file() as spill:
            spill.write(payload)
            spill.flush()
            self._notify(slot, len(payload), spill.fileno())

    def close(self) -> None:
        for reader in self._readers:
            reader.close()
        self._ring.close()

    def _claim_slot(self) -> int:
        for peer, reader in enumerate(self._readers):
            if not self._free_slots[peer]:
                try:
                    self._free_slots[peer] = len(reader.recv(self._slots))
                except ConnectionError:
                    raise PeerGoneError(peer) from None
                if not self._free_slots[peer]:
                    raise PeerGoneError(peer)
            self._free_slots[peer] -= 1
        slot, self._next_slot = self._next_slot, (self._next_slot + 1) % self._slots
        return slot

    def _notify(self, first: int, second: int, fd: int | None = None) -> None:
        notice = _NOTICE.pack(first, second)
        for peer, reader in enumerate(self._readers):
            try:
                if fd is None:
                    reader.sendall(notice)
                else:
                    socket.send_fds(reader, [notice], [fd])
            except ConnectionError:
                raise PeerGoneError(peer) from None


class QueueReader(Generic[Message]):
    """Construction waits for the writer's. `kind` is the msgspec type, or union, of the messages."""

    def __init__(self, writer: socket.socket, kind: Any) -> None:
        self._writer = writer
        self._decoder: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(kind)
        _, self._slot_bytes, fds = self._read_notice()
        self._ring = _map(fds[0])

    def fileno(self) -> int:
        """Readable when `receive` would not block."""
        return self._writer.fileno()

    def receive(self) -> Message:
        slot, size, fds = self._read_notice()
        start = slot * self._slot_bytes
        try:
            # A message may keep views of its payload, which must outlive the slot.
            return self._decoder.decode(_map(fds[0]) if fds else bytes(self._ring[start : start + size]))
        finally:
            with contextlib.suppress(ConnectionError):  # A dead writer's last messages are still worth reading.
                self._writer.send(b"\0")

    def close(self) -> None:
        self._writer.close()
        self._ring.release()

    def _read_notice(self) -> tuple[int, int, list[int]]:
        try:
            notice, fds, _, _ = socket.recv_fds(self._writer, _NOTICE.size, 1)
        except ConnectionError:
            raise PeerGoneError from None
        if not notice:
            raise PeerGoneError
        first, second = _NOTICE.unpack(notice)
        return first, second, fds


def _anonymous_file() -> BinaryIO:
    return open(os.memfd_create("cypris-queue"), "wb")


def _map(fd: int) -> memoryview:
    try:
        return memoryview(mmap.mmap(fd, 0, access=mmap.ACCESS_READ))
    finally:
        os.close(fd)
