"""All that the core keeps for a model, between frontends that only listen and ranks that the fake worker plays."""

import itertools
import random
from collections import defaultdict, deque
from types import SimpleNamespace

from prometheus_client.parser import text_string_to_metric_families

from cypris_engine.adapters.decrees import Decrees
from cypris_engine.adapters.registry import AdapterRegistry
from cypris_engine.frontends.connections import Asker, Frontends, Link
from cypris_engine.metrics.collector import Metrics
from cypris_engine.ranks.workers import Workers
from cypris_engine.serving import Serving
from cypris_engine.start import Started
from cypris_proto import engine_messages as messages
from cypris_proto import worker_messages as orders
from cypris_proto.adapters import Adapter, AdapterDescription, AdapterSource
from cypris_proto.config import AdapterConfig, EngineConfig, LogConfig, ModelConfig, ParallelConfig
from cypris_proto.description import Abilities, LayerGroup, Sizes, TextInterface, TokenizerFiles
from cypris_proto.launch import Endpoint, EngineLaunch
from cypris_proto.sampling import Sampling
from tests.support.fake_worker import VOCAB, FakeWorker

ROOMY = Sizes(max_model_len=64, rows=8, step_tokens=32, page_size=4, pages=200)
TEXT_ONLY = Abilities()
US, THEM = b"us", b"them"


def text_of(vocab_size):
    return TextInterface(vocab_size, TokenizerFiles(b"", {}, None, None), [1], {})


def samples_of(metrics):
    return samples_in(metrics.exposition())


def samples_in(exposition):
    families = text_string_to_metric_families(exposition.decode())
    return {sample.name.removeprefix("cypris:"): sample for family in families for sample in family.samples}


class Listeners(Frontends):
    def __init__(self):
        super().__init__(None)
        self.greeted, self.heard, self.outputs = {US: Link(), THEM: Link()}, [], defaultdict(list)
        self.hanging = set()

    def send(self, frontend, message):
        if isinstance(message, messages.Outputs):
            for output in message.outputs:
                self.outputs[output.id].append(output)
        elif isinstance(message, messages.Echo):
            if frontend not in self.hanging:
                self.take_echo(frontend, message)
        else:
            self.heard.append((frontend, message))


class FakeRanks:
    """Two of them. An adapter's path is its digest; "broken" fails on one rank, and "own N" has N more tokens."""

    name, ranks = None, range(2)

    def __init__(self, sizes, rng, images):
        self.worker, self.orders, self.reading, self._rng = FakeWorker(sizes, [None], images), [], [], rng
        self.reports = deque(orders.Report(rank, orders.Noted()) for rank in self.ranks)

    def read(self, ready):
        while self.reports:
            yield self.reports.popleft()

    def send(self, order):
        self.orders.append(order)
        answer = self.worker.run(order) if isinstance(order, orders.Step) else orders.Noted()
        self.reports.extend(orders.Report(rank, answer) for rank in self.ranks)
        match order:
            case orders.Prepare(grammars):
                self.reports.extend(orders.Report(0, orders.Prepared(each.name, None)) for each in grammars)
            case orders.ReadAdapter(adapter_id, source):
                self.worker.adapters[adapter_id] = Adapter(adapter_id, source, self._describe(source, 0))
                self.reading += [(rank, order) for rank in self.ranks]
            case orders.DropAdapter(adapter_id):
                del self.worker.adapters[adapter_id]

    def finish_a_read(self):
        rank, order = self.reading.pop(self._rng.randrange(len(self.reading)))
        read = orders.AdapterRead(order.id, self._describe(order.source, rank))
        if order.source.path == "broken" and rank:
            read = orders.AdapterRead(order.id, None, "it has no weights")
        self.reports.append(orders.Report(rank, read))

    def sent(self, kind):
        return [order for order in self.orders if isinstance(order, kind)]

    def _describe(self, source, rank):
        is_own = source.path.startswith("own ") and not rank
        text = text_of(VOCAB + int(source.path.removeprefix("own "))) if is_own else None
        digest = f"{source.path} {rank}" if source.path == "differs" else source.path
        return AdapterDescription(digest, 1, 5 if source.kind == "soft prompt" else 0, text)


class ServingRig:
    def __init__(self, sizes=ROOMY, seed=0, abilities=TEXT_ONLY, **options):
        adapters = AdapterConfig(**{"enable_lora": True, "enable_prompt_adapter": True} | options)
        engine, parallel = EngineConfig(adapters=adapters), ParallelConfig(tensor_parallel_size=2)
        launch = EngineLaunch(LogConfig(), ModelConfig(model="base"), engine, parallel, Endpoint(""))
        self.frontends, self.ranks = Listeners(), FakeRanks(sizes, random.Random(seed), abilities.images)
        self.registry = AdapterRegistry(adapters, ["base"], sizes.max_model_len, 2, itertools.count(1))
        model = SimpleNamespace(layer_groups=[LayerGroup()], drafter=None, abilities=abilities)
        workers = Workers(parallel, [self.ranks])
        self.metrics, self._ids = Metrics(engine), itertools.count()
        started = Started(launch, ["base"], model, text_of(VOCAB), sizes, workers, self.registry)
        self.serving = Serving(started, self.frontends, self.metrics, Decrees())
        self.metrics.watch(self.serving.gauges)

    def ask(self, change):
        """Returns what `done` takes."""
        asker = Asker(US, next(self._ids))
        self.serving.adapter_changes.make(asker, change)
        return asker.id

    def ask_to_load(self, name, path="weights", kind="lora", replace=False):
        return self.ask(messages.LoadAdapter(AdapterSource(kind, name, path), replace))

    def done(self, asked):
        self.frontends.report_changes()
        ends = [each for _, each in self.frontends.heard if isinstance(each, messages.AdminDone) and each.id == asked]
        assert len(ends) <= 1
        return ends[0] if ends else None

    def load(self, name, *arguments, **options):
        """Returns the adapter, or the `AdminDone` with a fault."""
        asked = self.ask_to_load(name, *arguments, **options)
        while not (done := self.done(asked)):
            self.turn()
        return done if done.fault else self.registry.served[name]

    def submit(self, adapter, prompt=(1, 2, 3), max_tokens=4, *, output=(), trial=0, **sampling):
        """Returns the request's id."""
        tokens = [*prompt, *output]
        spec = messages.TokenRequest(
            next(self._ids), tokens, len(prompt), max_tokens, Sampling(**sampling), trial=trial
        )
        spec.adapter, spec.stop_tokens = adapter.id if adapter else 0, [1] if "grammar" in sampling else []
        self.serving.submit(US, spec)
        return spec.id

    def turn(self, reads=True):
        if reads and self.ranks.reading:
            self.ranks.finish_a_read()
        self.serving.advance(())

    def finish(self):
        for _ in range(20_000):
            self.turn()
            if not (self.ranks.reports or self.ranks.reading):
                break
        assert not self.serving.gauges.requests and not self.registry.loads

    def tokens(self, request_id):
        return [token for output in self.frontends.outputs[request_id] for token in output.tokens]

    def end_of(self, request_id):
        """Its last output, once it has ended."""
        return next((output for output in self.frontends.outputs[request_id] if output.finish), None)
