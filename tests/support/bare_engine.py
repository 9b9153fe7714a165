"""An engine's real processes, for a test that plays both the supervisor and the frontends."""

import contextlib
import itertools
import time

import msgspec
import psutil
import zmq

from cypris_proto import engine_messages as messages
from cypris_proto.config import EngineConfig, LogConfig, ModelConfig, ParallelConfig
from cypris_proto.launch import Endpoint, EngineLaunch
from cypris_proto.process import Child, stop_children
from cypris_proto.sampling import Sampling
from cypris_proto.zmq_link import connect_dealer
from tests.support.server import is_alive
from tests.support.serving_rig import samples_in

PATIENCE_SECONDS = 120
GREEDY = Sampling(temperature=0)


def launch_of(model, folder, most_restarts=5, engine=None, **parallel):
    model = ModelConfig(model=str(model), served_model_name=("tiny",), device="cpu", dtype="float32")
    configs = LogConfig(), model, engine or EngineConfig(cpu_kvcache_space=0.25), ParallelConfig(**parallel)
    return EngineLaunch(*configs, Endpoint(f"ipc://{folder}/e"), most_restarts=most_restarts)


class BareEngine(contextlib.ExitStack):
    def __init__(self, launch):
        super().__init__()
        self.child, self._endpoint = Child("engine", "cypris_engine", launch), launch.endpoint
        self.callback(stop_children, [self.child])
        self._context = zmq.Context()
        self.callback(self._context.destroy, 0)

    def link(self):
        dealer = self._context.socket(zmq.DEALER)
        connect_dealer(dealer, self._endpoint)
        return Link(dealer)

    def workers(self):
        children = filter(is_alive, psutil.Process(self.child.pid).children(recursive=True))
        return [child for child in children if child.cmdline()[-1:] == ["cypris_workers"]]

    def end(self):
        """Waits for its exit status."""
        while self.child.listen():
            pass
        return self.child.wait(15)


class Link:
    def __init__(self, dealer):
        self.dealer, self.heard, self._ids = dealer, [], itertools.count()
        self.send(messages.Hello(messages.PROTOCOL_VERSION))

    def send(self, message):
        self.dealer.send(msgspec.msgpack.encode(message))

    def hear(self, kind, such_that=lambda _: True, echoes=True):
        """The next such message. All that come are kept in `heard`."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while self.dealer.poll(1000 * PATIENCE_SECONDS) and time.monotonic() < deadline:
            self.heard.append(message := msgspec.msgpack.decode(self.dealer.recv(), type=messages.ToFrontend))
            if isinstance(message, kind) and such_that(message):
                return message
            assert not isinstance(message, messages.Goodbye), message
            if echoes and isinstance(message, messages.Echo):
                self.send(message)
        raise TimeoutError(kind)

    def change(self, change):
        self.send(messages.Admin(next(self._ids), change))
        return self.hear(messages.AdminDone)

    def metric(self, name):
        self.send(messages.MetricsQuery())
        return samples_in(self.hear(messages.Reply).content)[name].value

    def submit(self, prompt=(5, 6, 7), max_tokens=8, sampling=GREEDY, output=(), **fields):
        spec = messages.TokenRequest(next(self._ids), [*prompt, *output], len(prompt), max_tokens, sampling, **fields)
        self.send(messages.Submit(spec))
        return spec.id

    def outputs(self, request_id):
        batches = (message.outputs for message in self.heard if isinstance(message, messages.Outputs))
        return [output for batch in batches for output in batch if output.id == request_id]

    def tokens(self, request_id):
        """Waits for its end."""
        while not any(output.finish for output in self.outputs(request_id)):
            self.hear(messages.Outputs)
        assert not (error := self.outputs(request_id)[-1].error), error
        return [token for output in self.outputs(request_id) for token in output.tokens]
