"""The Ray actor on each node. It runs the node's ranks as the core would, and carries their messages over ZMQ."""

import contextlib
import os

import msgspec
import zmq

from cypris_engine.cluster.network import interface_of
from cypris_engine.ranks.node import LocalNode, poll
from cypris_proto.errors import StartupError
from cypris_proto.launch import Endpoint, NodeLaunch
from cypris_proto.node_messages import FromNode, Logged, StartRanks, ToNode
from cypris_proto.worker_messages import Failed, Inspect, Report
from cypris_proto.zmq_link import bound_router

PIPE_BYTES = 1 << 16
IDLE_SECONDS = 10


class Relay:
    """Its workers die with it. Ray kills it when the core dies, but not if the head is lost too."""

    def listen(self, host: str, key: str) -> str:
        address = f"tcp://[{host}]:*" if ":" in host else f"tcp://{host}:*"
        self._stack = contextlib.ExitStack()
        self._link = self._stack.enter_context(bound_router(Endpoint(address, key)))
        self._encode, self._decode = msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder(ToNode).decode
        return self._link.getsockopt_string(zmq.LAST_ENDPOINT)

    def run(self) -> None:
        """However it ends, the link closes, which the core sees."""
        with self._stack:
            start = self._receive()
            assert isinstance(start, StartRanks)
            os.environ.pop("OMP_NUM_THREADS", None)  # Ray sets it to the actor's share of the CPUs.
            os.environ.update(start.environment | dict(os.environ))
            logs, output = os.pipe()
            try:
                node = self._stack.enter_context(contextlib.closing(LocalNode(_with_interface(start.launch), output)))
            except (StartupError, OSError) as error:
                self._send(Report(start.launch.first_rank, Failed(str(error))))
                return
            while True:
                self._carry(node, logs)

    def _carry(self, node: LocalNode, logs: int) -> None:
        ready = poll([self._link, logs, *node.sources()], IDLE_SECONDS)
        if not ready:
            self._send(Logged(b""))  # This raises once the core is out of reach.
        if logs in ready:  # First, so that a traceback arrives before the failure that ends the core.
            self._send(Logged(os.read(logs, PIPE_BYTES)))
        for report in node.read(ready):
            self._send(report)
        if self._link in ready:
            if isinstance(order := self._receive(), Inspect):
                for report in node.inspect(order):
                    self._send(report)
            else:
                assert not isinstance(order, StartRanks)
                node.send(order)

    def _receive(self) -> ToNode:
        self._core, payload = self._link.recv_multipart()
        message: ToNode = self._decode(payload)
        return message

    def _send(self, message: FromNode) -> None:
        self._link.send_multipart([self._core, self._encode(message)])


def _with_interface(launch: NodeLaunch) -> NodeLaunch:
    if launch.host is None:
        return launch
    if not (interface := interface_of(launch.host) or os.environ.get("GLOO_SOCKET_IFNAME")):
        raise StartupError(f"no network interface has the address {launch.host}: set GLOO_SOCKET_IFNAME on that node")
    return msgspec.structs.replace(launch, interface=interface)
