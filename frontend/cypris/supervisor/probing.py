"""Asks engines how they are, as a frontend that greets them and leaves."""

import math
import time
from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import zmq

from cypris_proto import engine_messages as messages
from cypris_proto.launch import Endpoint
from cypris_proto.zmq_link import connect_dealer


class Finding(NamedTuple):
    passes: bool
    words: str


def examine(endpoints: Sequence[Endpoint], *, ready: bool, seconds: float) -> list[Finding]:
    context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
    try:
        dealers = [context.socket(zmq.DEALER) for _ in endpoints]
        for dealer, endpoint in zip(dealers, endpoints, strict=True):
            connect_dealer(dealer, endpoint)
            dealer.send(msgspec.msgpack.encode(messages.Hello(messages.PROTOCOL_VERSION)))
        deadline = time.monotonic() + seconds
        return [_hear(dealer, ready, deadline) for dealer in dealers]
    finally:
        context.destroy(linger=0)


def _hear(dealer: zmq.Socket[bytes], ready: bool, deadline: float) -> Finding:
    """A greeting ends with a status. Before that comes a word on the model, unless the first one is still loading."""
    absence: str | None = "its model is loading"
    while dealer.poll(max(0, math.ceil(1000 * (deadline - time.monotonic())))):
        try:
            message = msgspec.msgpack.decode(dealer.recv(), type=messages.ToFrontend)
        except msgspec.DecodeError:
            return Finding(False, "does not speak this release's protocol")
        match message:
            case messages.Goodbye(reason):
                return Finding(False, f"is not live: {_one_line(reason)}")
            case messages.Identity() if not ready:
                return Finding(True, "is live")
            case messages.Welcome():
                absence = None
            case messages.NoModel(reason) | messages.Restarting(reason):
                absence = reason
            case messages.Status(stalled=stalled, draining=draining):
                fault = "it is draining" if draining else "its workers have stalled" if stalled else absence
                return Finding(False, f"is not ready: {_one_line(fault)}") if fault else Finding(True, "is ready")
    return Finding(
        False, "does not answer" + (", or has another --engine-key" if dealer.mechanism == zmq.CURVE else "")
    )


def _one_line(text: str) -> str:
    return " ".join(text.split())
