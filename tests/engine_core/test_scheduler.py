"""The scheduler and the KV cache, against a worker that checks every page that it is told to read."""

import random
from collections import defaultdict, deque

import pytest

from cypris_engine.kv_cache import KVCache
from cypris_engine.request import Request
from cypris_engine.scheduler import MOST_OVERTAKERS, Scheduler
from cypris_proto.description import LayerGroup, Sizes
from cypris_proto.engine_messages import TokenRequest
from cypris_proto.sampling import Sampling
from tests.support.fake_worker import VOCAB, FakeWorker, next_token


class Rig:
    def __init__(self, sizes, windows=(None,), depth=2):
        self.scheduler = Scheduler(sizes, KVCache(sizes.pages, sizes.page_size, list(map(LayerGroup, windows))))
        self.worker, self.depth = FakeWorker(sizes, windows), depth
        self.requests, self.steps, self.under_way = [], [], deque()
        self.outputs = defaultdict(list)

    def add(self, prompt, max_tokens, sampling=None, **fields):
        spec = TokenRequest(len(self.requests), prompt, len(prompt), max_tokens, sampling or Sampling(), **fields)
        self.requests.append(request := Request(b"", spec))
        self.scheduler.add(request)
        return request

    def turn(self):
        """False once nothing is left to run."""
        while len(self.under_way) < self.depth and (step := self.scheduler.schedule()):
            self.steps.append(step)
            self.under_way.append(self.worker.run(step))
            for request in self.scheduler.running:
                assert request.cut_at_or_before(request.scheduled) == request.scheduled
        if not self.under_way:
            return False
        for request, output in self.scheduler.update(self.under_way.popleft()):
            self.outputs[request].append(output)
        return True

    def finish(self):
        while self.turn():
            assert len(self.steps) < 20_000
        assert not self.scheduler.waiting and not self.scheduler.running
        assert self.scheduler.cache.pool.available == self.scheduler.cache.pool.total

    def tokens(self, request):
        return [token for output in self.outputs[request] for token in output.tokens]


def alone(request):
    """The output and the finish reason with no batching, cache or overlap."""
    tokens = list(request.tokens[: request.prompt_len])
    while len(tokens) < request.max_len:
        tokens.append(next_token(tokens))
        if tokens[-1] in request.stop_tokens:
            return tokens[request.prompt_len :], "stop"
    return tokens[request.prompt_len :], "length"


def add_random_request(rig, rng, stems, sizes):
    prompt = rng.choice(stems)[: rng.randint(0, 30)] + rng.choices(range(VOCAB), k=rng.randint(1, 10))
    if rig.requests and rng.random() < 0.2:  # The next turn of a conversation.
        prompt = list(rng.choice(rig.requests).tokens[:50])
    start = rng.randrange(len(prompt))
    span = (start, min(len(prompt), start + rng.randint(1, sizes.step_tokens)))
    rig.add(
        prompt,
        rng.randint(0, sizes.max_model_len - len(prompt)),
        Sampling(prompt_logprobs=rng.choice([None, None, 0])),
        stop_tokens=rng.choice([[], [3]]),
        cache_salt=rng.choice(["", "", "tenant"]),
        whole_spans=rng.choice([[], [], [span]]),
    )


@pytest.mark.parametrize("seed", range(20))
def test_any_traffic_gives_each_request_the_tokens_that_it_would_get_alone(seed):
    rng, preemptions, hits = random.Random(seed), 0, 0
    for _ in range(25):
        windows, page_size = rng.choice([[None], [None], [6], [None, 5], [9, 9, None]]), rng.choice([1, 4, 8])
        pages = 64 // page_size * len(windows) * rng.choice([1, 1, 2, 10])
        sizes = Sizes(64, rng.choice([1, 3, 8]), rng.choice([1, 5, 16, 100]), page_size, pages)
        rig, aborted = Rig(sizes, windows, depth=rng.choice([1, 2, 2, 4])), set()
        stems = [rng.choices(range(VOCAB), k=30) for _ in range(2)]
        for _ in range(60):
            if rng.random() < 0.25:
                add_random_request(rig, rng, stems, sizes)
            if rng.random() < 0.04 and (live := [request for request in rig.requests if not request.finished]):
                aborted.add(victim := rng.choice(live))
                rig.scheduler.remove(victim)
            rig.turn()
        rig.finish()

        for request in rig.requests:
            (tokens, finish), outputs = alone(request), rig.outputs[request]
            if request in aborted:
                assert rig.tokens(request) == tokens[: len(rig.tokens(request))]
                continue
            assert rig.tokens(request) == tokens
            assert [output.finish for output in outputs] == [None] * (len(outputs) - 1) + [finish]
            scored = [score.logprob for output in outputs for score in output.prompt_scores or []]
            assert scored == ([] if request.sampling.prompt_logprobs is None else list(range(1, request.prompt_len)))
        preemptions += rig.scheduler.preemptions
        hits += sum(request.cached_tokens for request in rig.requests)
    assert preemptions and hits


ROOMY = Sizes(max_model_len=1024, rows=8, step_tokens=32, page_size=4, pages=1000)


def test_the_next_step_is_planned_before_the_last_ones_token_is_known():
    rig = Rig(ROOMY)
    rig.add([1, 2, 3], 3)
    assert [rig.scheduler.schedule().counts for _ in range(3)] == [[3], [1], [1]]
    assert rig.scheduler.schedule() is None


def test_a_long_prompt_holds_up_neither_live_streams_nor_a_short_prompt_behind_it():
    rig = Rig(ROOMY)
    live = rig.add([1], 100)
    rig.turn()
    long, second_long, short = rig.add([2] * 500, 1), rig.add([3] * 500, 1), rig.add([4] * 10, 1)
    for _ in range(3):
        rig.turn()
    assert (short.finished, long.finished, second_long.row) == (True, False, None)
    assert all(live.row in step.rows for step in rig.steps)
    rig.finish()


def test_a_stream_of_short_prompts_does_not_starve_a_long_one():
    rig = Rig(ROOMY)
    long = rig.add([2] * 320, 1)
    for index in range(22):
        for other in range(4):
            rig.add([other, index, 5, 5, 5], 1)
        rig.turn()
    assert long.finished


def test_a_few_short_prompts_pass_one_that_waits_for_pages():
    rig = Rig(Sizes(max_model_len=400, rows=8, step_tokens=32, page_size=4, pages=100))
    running = rig.add([1] * 100, 200)
    while not rig.outputs[running]:
        rig.turn()
    blocked = rig.add([2] * 350, 1)
    shorts = [rig.add([3, index], 1) for index in range(30)]
    for _ in range(100):
        rig.turn()
    assert not blocked.admitted_at
    assert [short.finished for short in shorts] == [index < MOST_OVERTAKERS for index in range(30)]
    rig.finish()


def test_choices_of_one_prompt_compute_it_once():
    rig = Rig(ROOMY)
    requests = [rig.add([5] * 101, 1) for _ in range(4)]
    rig.finish()
    assert [request.cached_tokens for request in requests] == [0, 100, 100, 100]


def test_the_cache_evicts_the_least_recently_used_pages_and_tails_before_heads():
    rig = Rig(Sizes(max_model_len=64, rows=1, step_tokens=64, page_size=4, pages=9))
    old, new, other = ([token] * 13 for token in (1, 2, 3))
    requests = [rig.add(prompt, 1) for prompt in (old, new, other, new, old)]
    rig.finish()
    assert [request.cached_tokens for request in requests] == [0, 0, 0, 12, 8]


def test_a_sliding_window_gives_its_pages_back():
    rig = Rig(ROOMY, windows=[8])
    request = rig.add([1], 200)
    while len(request.tokens) < 190:
        rig.turn()
    assert ROOMY.pages - rig.scheduler.cache.pool.available <= 4
