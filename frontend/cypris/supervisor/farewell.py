"""Says goodbye for cores that died without a word, so that their frontends' requests do not wait for a successor."""

import contextlib
import time
from collections.abc import Sequence

import msgspec
import zmq

from cypris_proto.engine_messages import Goodbye
from cypris_proto.errors import StartupError
from cypris_proto.launch import Endpoint
from cypris_proto.zmq_link import bound_router

LISTENING_SECONDS = 2.0  # A frontend that has lost its engine calls again after one.


def say_goodbye(endpoints: Sequence[Endpoint], reason: str) -> None:
    goodbye = msgspec.msgpack.encode(Goodbye(reason.encode(errors="replace").decode()))
    with contextlib.ExitStack() as stack:
        poller = zmq.Poller()
        for endpoint in endpoints:
            with contextlib.suppress(StartupError):  # Another engine has taken the address.
                poller.register(stack.enter_context(bound_router(endpoint)), zmq.POLLIN)
        deadline = time.monotonic() + LISTENING_SECONDS
        while poller.sockets and (seconds := deadline - time.monotonic()) > 0:
            for router, _ in poller.poll(int(1000 * seconds)):
                with contextlib.suppress(zmq.ZMQError):  # The frontend has left.
                    router.send_multipart([router.recv_multipart()[0], goodbye])
