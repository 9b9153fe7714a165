"""The core's end of the link to a relay."""

import sys
from collections.abc import Container, Iterator

import msgspec
import zmq
from msgspec.structs import replace

from cypris_engine.cluster.paths import absolute
from cypris_engine.ranks.node import Source, WorkerError, poll
from cypris_proto.errors import StartupError
from cypris_proto.launch import Endpoint
from cypris_proto.node_messages import FromNode, Logged, StartRanks, ToNode
from cypris_proto.worker_messages import Inspect, ReadAdapter, Report
from cypris_proto.zmq_link import connect_dealer

CONNECT_SECONDS = 20


class RemoteNode:
    def __init__(self, name: str, context: zmq.Context[zmq.Socket[bytes]], relay: Endpoint, start: StartRanks) -> None:
        self.name: str | None = name
        self.ranks = start.launch.ranks
        self._encode, self._decode = msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder(FromNode).decode
        self._link = context.socket(zmq.DEALER)
        self._events = self._link.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED)
        connect_dealer(self._link, relay)
        if not poll([self._events], CONNECT_SECONDS):
            raise StartupError(f"cannot reach {name} at {relay.address}: the nodes must accept each other on all ports")
        self._events.recv_multipart()  # From here on, any event means that the link has ended.
        self.send(start)

    def sources(self) -> list[Source]:
        return [self._link, self._events]

    def read(self, ready: Container[Source]) -> Iterator[Report]:
        while self._link.poll(0):
            if isinstance(message := self._decode(self._link.recv()), Logged):
                print(message.text.decode(errors="replace"), end="", file=sys.stderr, flush=True)
            else:
                yield message
        if self._events in ready:
            first, last = self.ranks[0], self.ranks[-1]
            ranks = f"rank {first}" if first == last else f"ranks {first} to {last}"
            raise WorkerError(f"{self.name} was lost, and with it {ranks}: it has died or cannot be reached")

    def send(self, message: ToNode) -> None:
        if isinstance(message, ReadAdapter):
            message = replace(message, source=replace(message.source, path=absolute(message.source.path)))
        self._link.send(self._encode(message))

    def inspect(self, inspection: Inspect) -> list[Report]:
        self.send(inspection)
        return []
