"""The core's side of the ZMQ link: typed messages from and to any number of frontends."""

import logging
import time
from collections.abc import Iterator

import msgspec
import zmq

from cypris_proto.engine_messages import Goodbye, ToEngine, ToFrontend

SECONDS_PER_TURN = 0.004  # A flood of messages must not keep the next step from being planned.

log = logging.getLogger(__name__)


class Frontends:
    def __init__(self, router: zmq.Socket[bytes]) -> None:
        self.socket = router
        self._encode = msgspec.msgpack.Encoder().encode
        self._decoder: msgspec.msgpack.Decoder[ToEngine] = msgspec.msgpack.Decoder(ToEngine)

    def receive(self) -> Iterator[tuple[bytes, ToEngine]]:
        """The messages that have arrived, each with its sender. Never blocks."""
        deadline = time.monotonic() + SECONDS_PER_TURN
        while time.monotonic() < deadline:
            try:
                frames = self.socket.recv_multipart(zmq.NOBLOCK)
            except zmq.Again:
                return
            try:
                message = self._decoder.decode(frames[-1])
            except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
                log.warning("A frontend sent a malformed message: %s", error)
                self.send(frames[0], Goodbye(f"the engine could not read a message: {error}"))
                continue
            yield frames[0], message

    def send(self, frontend: bytes, message: ToFrontend) -> bool:
        """False if that frontend has left."""
        try:
            self.socket.send(frontend, zmq.SNDMORE)
        except zmq.ZMQError as error:
            if error.errno != zmq.EHOSTUNREACH:
                raise
            return False
        self.socket.send(self._encode(message))
        return True
