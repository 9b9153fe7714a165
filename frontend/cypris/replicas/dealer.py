"""A ZMQ socket on the event loop. pyzmq's own costs more for each message than all else that a token needs."""

import asyncio
import contextlib
from typing import Self

import zmq

_POLLIN = int(zmq.POLLIN)  # An enum's operators are slow.


class Dealer:
    """ZMQ's descriptor signals news only once, and any use of the socket may take the signal. So each use polls."""

    def __init__(self, socket: zmq.Socket[bytes]) -> None:
        self._socket, self._loop, self._has_input = socket, asyncio.get_running_loop(), asyncio.Event()

    def __enter__(self) -> Self:
        self._loop.add_reader(self._socket.fileno(), self.poll)
        return self

    def __exit__(self, *_: object) -> None:
        self._loop.remove_reader(self._socket.fileno())

    def poll(self) -> bool:
        """Whether a message waits, in which case `receive` is woken."""
        if has_input := bool(int(self._socket.get(zmq.EVENTS)) & _POLLIN):
            self._has_input.set()
        return has_input

    def send(self, message: bytes, *, copy: bool = True) -> None:
        with contextlib.suppress(zmq.Again):  # The peer is gone for good, as the socket's monitor will tell.
            self._socket.send(message, zmq.NOBLOCK, copy=copy)
        self.poll()

    async def receive(self) -> bytes:
        """For one task at a time."""
        while not self.poll():
            self._has_input.clear()
            await self._has_input.wait()
        return self._socket.recv(zmq.NOBLOCK)
