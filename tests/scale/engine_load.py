"""Keeps a core busy over ZMQ, as a frontend without text would."""

import itertools
import random
import time

import msgspec
import zmq

from cypris_proto import engine_messages as messages
from cypris_proto.launch import Endpoint
from cypris_proto.sampling import Sampling
from cypris_proto.zmq_link import connect_dealer

PROMPT_TOKENS, OUTPUT_TOKENS = 128, 256  # The second is a mean.


class EngineLoad:
    def __init__(self, address):
        self._dealer = zmq.Context.instance().socket(zmq.DEALER)
        self._decode, self._ids = msgspec.msgpack.Decoder(messages.ToFrontend).decode, itertools.count()
        self._open, self._random = set(), random.Random(0)
        self._dealer.rcvtimeo = 30_000
        connect_dealer(self._dealer, Endpoint(address))
        self._send(messages.Hello(messages.PROTOCOL_VERSION))

    def close(self):
        self._send(messages.Abort(list(self._open), "abort"))
        self._dealer.close()

    def keep_running(self, running, seconds):
        """Returns the tokens and the steps that came meanwhile. A request that ends is replaced."""
        tokens, steps, deadline = 0, 0, time.monotonic() + seconds
        while time.monotonic() < deadline:
            while len(self._open) < running:
                self._submit()
            message = self._decode(self._dealer.recv())
            if isinstance(message, messages.Echo):
                self._send(message)
            elif isinstance(message, messages.Outputs):
                tokens, steps = tokens + len(message.outputs), steps + 1
                for output in [each for each in message.outputs if each.finish]:
                    assert output.finish == "length", output.error
                    self._open.remove(output.id)
        return tokens, steps

    def _submit(self):
        self._open.add(number := next(self._ids))
        prompt = [self._random.randrange(1000), self._random.randrange(1000), *range(PROMPT_TOKENS - 2)]
        length = self._random.randint(OUTPUT_TOKENS // 2, OUTPUT_TOKENS * 3 // 2)
        self._send(messages.Submit(messages.TokenRequest(number, prompt, len(prompt), length, Sampling(), [1])))

    def _send(self, message):
        self._dealer.send(msgspec.msgpack.encode(message))
