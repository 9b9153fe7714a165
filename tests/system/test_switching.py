"""An engine that unloads one model and loads another, as a frontend hears it."""

import contextlib
import itertools

import msgspec
import pytest
import zmq

from cypris_proto import engine_messages as messages
from cypris_proto.config import AdapterConfig, EngineConfig, ModelConfig, ParallelConfig
from cypris_proto.launch import Endpoint
from cypris_proto.sampling import Sampling
from cypris_proto.zmq_link import connect_dealer
from tests.support.adapters import greedy_tokens, write_lora
from tests.support.server import START_SECONDS, Service, assert_nothing_is_left, eventually, is_alive

pytestmark = pytest.mark.slow

PROMPT = [5, 6, 7, 8]


class Link:
    def __init__(self, dealer):
        self._dealer, self._ids = dealer, itertools.count()
        self.send(messages.Hello(messages.PROTOCOL_VERSION))

    def send(self, message):
        self._dealer.send(msgspec.msgpack.encode(message))

    def hear(self, kind):
        """The next message, apart from outputs and routine news that are not asked for."""
        while True:
            assert self._dealer.poll(1000 * START_SECONDS)
            message = msgspec.msgpack.decode(self._dealer.recv(), type=messages.ToFrontend)
            if isinstance(message, kind):
                return message
            assert isinstance(message, messages.Outputs | messages.Echo | messages.Identity | messages.Status), message
            if isinstance(message, messages.Echo):
                self.send(message)

    def ask(self, change):
        self.send(messages.Admin(next(self._ids), change))

    def unload(self):
        self.ask(messages.UnloadModel())
        assert self.hear(messages.NoModel).reason == "the model was unloaded"
        assert self.hear(messages.AdminDone).fault is None

    def query(self, query):
        self.send(query)
        return self.hear(messages.Reply).content

    def submit(self, max_tokens, adapter=0):
        spec = messages.TokenRequest(next(self._ids), PROMPT, len(PROMPT), max_tokens, Sampling(temperature=0))
        self.send(messages.Submit(msgspec.structs.replace(spec, adapter=adapter)))

    def generate(self, adapter=0):
        self.submit(6, adapter)
        outputs = self.hear(messages.Outputs).outputs
        while not outputs[-1].finish:
            outputs += self.hear(messages.Outputs).outputs
        return outputs[-1].error or [token for output in outputs for token in output.tokens]


@contextlib.contextmanager
def linked(address):
    with zmq.Context() as context, context.socket(zmq.DEALER) as dealer:
        connect_dealer(dealer, Endpoint(address))
        yield Link(dealer)


def loading(model, ranks=1, **adapters):
    return messages.LoadModel(
        ModelConfig(model=str(model), served_model_name=("second",), dtype="float32"),
        EngineConfig(max_model_len=64, adapters=AdapterConfig(**adapters)),
        ParallelConfig(tensor_parallel_size=ranks),
    )


def test_an_engine_outlives_its_models_and_answers_while_it_has_none(tiny, tmp_path):
    address, reference = f"ipc://{tmp_path}/e", write_lora(tmp_path / "lora", tiny)
    with Service("engine", tiny, "--engine", address) as engine, linked(address) as one:
        assert not one.hear(messages.Welcome).takes_adapters
        assert one.query(messages.StorePut(b"key", b"", b"", b"question", b"answer")) == b"key"
        one.ask(loading(tiny))
        assert "unload it first" in one.hear(messages.AdminDone).fault
        one.submit(30000)
        one.hear(messages.Outputs)

        (worker,) = engine.running("cypris_workers")
        one.unload()
        assert not is_alive(worker)
        (core,) = engine.running("cypris_engine")
        files = core.num_fds()
        assert one.generate() == "the model was unloaded"

        one.ask(loading(tmp_path / "nothing"))
        assert [one.hear(messages.NoModel).reason for _ in range(2)] == [
            "a model is being loaded",
            "no model is loaded",
        ]
        assert "nothing does not exist" in one.hear(messages.AdminDone).fault
        assert (engine.running("cypris_workers"), core.num_fds()) == ([], files)

        one.ask(loading(tiny, ranks=2, lora_modules=(f"style={tmp_path}/lora",)))
        one.hear(messages.NoModel)
        stopped = eventually(lambda: engine.running("cypris_workers"))[0]
        stopped.suspend()
        with linked(address) as two:
            assert two.hear(messages.NoModel).reason == "a model is being loaded"
            assert two.query(messages.StoreQuery(b"key", "answer")) == b"answer"
            assert b'finished_reason="error",model_name="%s"} 1.0' % bytes(tiny) in two.query(messages.MetricsQuery())
            two.ask(messages.UnloadModel())
            assert two.hear(messages.AdminDone).cause == "busy"
            stopped.resume()
            for link in (one, two):
                welcome = link.hear(messages.Welcome)
                assert (welcome.model_names, welcome.max_model_len) == (["second"], 64)
            two.send(two.hear(messages.Echo))
            assert one.hear(messages.AdminDone).fault is None
        assert one.generate(welcome.adapters[0].id) == greedy_tokens(reference, PROMPT, 6) != one.generate()

        one.unload()
        one.ask(loading(tiny))
        eventually(lambda: engine.running("cypris_workers"))
        tree = engine.tree()
        engine.press_control_c()
        assert_nothing_is_left(engine, tree)
        assert (engine.process.wait(), "Traceback" in engine.log) == (0, False)


def test_an_adapter_that_cannot_be_served_stops_the_start(tiny, tmp_path):
    write_lora(tmp_path, tiny)
    (tmp_path / "adapter_model.safetensors").write_bytes(b"cut short")
    with Service("run", tiny, "--lora-modules", f"style={tmp_path}") as service:
        service.wait_for("ERROR.*style")
        assert (service.process.wait(15), "Traceback" in service.log) == (1, False)


def test_each_model_gets_a_private_ray_cluster_of_its_own(tiny, tmp_path):
    address, ray = f"ipc://{tmp_path}/e", ("--distributed-executor-backend", "ray")
    with Service("engine", tiny, "--engine", address, *ray) as engine, linked(address) as link:
        link.hear(messages.Welcome)
        tokens = link.generate()
        link.unload()
        assert not engine.running("cypris_workers")
        link.ask(loading(tiny))
        for kind in (messages.NoModel, messages.Welcome, messages.AdminDone):
            link.hear(kind)
        assert link.generate() == tokens and engine.log.count("Ray placed") == 2
