"""The scheduler and the KV cache, driving the fake worker."""

from collections import defaultdict, deque

from cypris_engine.cache.kv_cache import KVCache
from cypris_engine.request import Request
from cypris_engine.scheduling.scheduler import Scheduler
from cypris_proto.description import LayerGroup
from cypris_proto.engine_messages import TokenRequest
from cypris_proto.sampling import Sampling
from tests.support.fake_worker import FakeWorker, inputs_of, next_token


def layer_groups(windows, recurrent):
    return [*map(LayerGroup, windows), *([LayerGroup(recurrent=True)] if recurrent else [])]


class Rig:
    def __init__(self, sizes, windows=(None,), depth=2, images=None):
        self.cache = KVCache(sizes, layer_groups(windows, sizes.state_pages))
        self.scheduler = Scheduler(sizes, self.cache, images=images)
        self.worker, self.depth = FakeWorker(sizes, windows, images), depth
        self.held = {}
        self.requests, self.steps, self.under_way = [], [], deque()
        self.outputs = defaultdict(list)

    def add(self, prompt, max_tokens, sampling=None, **fields):
        spec = TokenRequest(len(self.requests), prompt, len(prompt), max_tokens, sampling or Sampling(), **fields)
        self.requests.append(request := Request(b"", spec, held=self.held))
        self.scheduler.add(request)
        return request

    def turn(self):
        """False once nothing is left to run."""
        while len(self.under_way) < self.depth and self.send():
            pass
        if not self.under_way:
            return False
        self.receive()
        return True

    def send(self):
        if step := self.scheduler.schedule():
            self.steps.append(step)
            self.under_way.append(self.worker.run(step))
        assert not self.cache.swap_space.take_swaps()  # None is left behind.
        for request in self.scheduler.running:
            assert request.cut_at_or_before(request.scheduled) == request.scheduled
        return step

    def receive(self):
        for request, output in self.scheduler.update(self.under_way.popleft()):
            self.outputs[request].append(output)

    def finish(self):
        while self.turn():
            assert len(self.steps) < 20_000
        assert not self.scheduler.waiting and not self.scheduler.running
        assert self.cache.pool.available == self.cache.pool.total

    def tokens(self, request):
        return [token for output in self.outputs[request] for token in output.tokens]


def alone(request):
    """The output and the finish reason with no batching, cache or overlap."""
    tokens = inputs_of(request.tokens[: request.prompt_len], request)
    while len(tokens) < request.max_len:
        tokens.append(next_token(tokens))
        if tokens[-1] in request.stop_tokens:
            return tokens[request.prompt_len :], "stop"
    return tokens[request.prompt_len :], "length"
