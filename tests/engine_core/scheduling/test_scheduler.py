"""The scheduler and the KV cache, against a worker that checks every page that it is told to read."""

import random

import pytest

from cypris_engine.cache.policies import Policies
from cypris_engine.scheduling.scheduler import MOST_OVERTAKERS
from cypris_proto.description import Sizes
from cypris_proto.sampling import Sampling
from tests.support.fake_worker import VOCAB
from tests.support.scheduler_rig import Rig, alone, layer_groups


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


def random_rig(rng):
    """Half of the pools have only what the memory plan demands for one context."""
    windows = rng.choice([[None], [None], [6], [1], [None, 5], [9, 9, None], [3, 20]])
    page_size, step_tokens, state_pages = (
        rng.choice([1, 4, 8]),
        rng.choice([1, 5, 16, 100]),
        rng.choice([0, 0, 0, 1, 5]),
    )
    policies = Policies(layer_groups(windows, state_pages), page_size, step_tokens, state_pages)
    pages = policies.most_pages(64) * rng.choice([1, 1, 2, 10])
    host_pages, stages = rng.choice([0, 0, 2, pages // 2, pages, 10 * pages]), rng.choice([1, 1, 1, 2, 3, 4])
    sizes = Sizes(64, rng.choice([1, 3, 8]), step_tokens, page_size, pages, host_pages, stages, state_pages)
    return Rig(sizes, windows, depth=rng.choice([0, 1, 1, 3]) + stages), sizes


@pytest.mark.parametrize("seed", range(20))
def test_any_traffic_gives_each_request_the_tokens_that_it_would_get_alone(seed):
    rng, preemptions, hits, restored = random.Random(seed), 0, 0, 0
    for _ in range(25):
        (rig, sizes), aborted = random_rig(rng), set()
        stems = [rng.choices(range(VOCAB), k=30) for _ in range(2)]
        for _ in range(60):
            if rng.random() < 0.25:
                add_random_request(rig, rng, stems, sizes)
            if rng.random() < 0.04 and (live := [request for request in rig.requests if not request.finished]):
                aborted.add(victim := rng.choice(live))
                rig.scheduler.remove(victim, reusable=rng.random() < 0.7)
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
        restored += sum(read > 0 for step in rig.steps for _, _, read in step.swaps)
    assert preemptions and hits and restored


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
    assert not blocked.times.admitted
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


@pytest.mark.parametrize(("windows", "pages"), [([16], 13), ([16] * 5 + [None], 5 * 13 + 256)])
def test_a_context_far_longer_than_a_groups_share_of_the_pool_runs_and_is_found_again(windows, pages):
    rig = Rig(Sizes(max_model_len=1024, rows=2, step_tokens=32, page_size=4, pages=pages), windows)
    first = rig.add([index % VOCAB for index in range(970)], 30)
    rig.finish()
    second = rig.add([*first.tokens, 1, 2], 22)
    rig.finish()
    assert all(rig.tokens(request) == alone(request)[0] for request in (first, second))
    assert (second.cached_tokens, rig.scheduler.preemptions) == (996, 0)


def test_a_window_holds_a_chunks_pages_only_for_that_step():
    rig = Rig(ROOMY, windows=[8])
    rig.add([1] * 30, 10)
    rig.send()
    assert ROOMY.pages - rig.cache.pool.available == 3


RECURRENT = Sizes(max_model_len=64, rows=8, step_tokens=16, page_size=4, pages=24, state_pages=6)


def test_recurrent_state_limits_how_many_run_and_allows_no_hit():
    rig = Rig(RECURRENT)
    requests = [rig.add([5] * 5, 3) for _ in range(5)]
    rig.turn()
    assert len(rig.scheduler.running) == 3
    rig.finish()
    assert [(request.cached_tokens, rig.tokens(request)) for request in requests] == [(0, alone(requests[0])[0])] * 5


def test_a_preempted_request_builds_its_state_again_from_the_first_token():
    rig = Rig(RECURRENT)
    requests = [rig.add([token], 60) for token in (1, 2)]
    rig.finish()
    assert rig.scheduler.preemptions and all(rig.tokens(request) == alone(request)[0] for request in requests)
    assert {new.computed for step in rig.steps for new in step.new_rows} == {0}


@pytest.mark.parametrize("fault", ["shared", "stale", "swapped"])
def test_the_fake_worker_notices_a_wrong_state(fault):
    rig = Rig(RECURRENT, depth=1)
    one, other = rig.add([1, 2], 20), rig.add([1, 2], 20)
    rig.turn()
    pages = rig.worker.rows[one.row].pages
    pages[1, 0] = {"shared": other.pages.state[0], "stale": RECURRENT.pages, "swapped": one.pages.state[1]}[fault]
    with pytest.raises(AssertionError):
        rig.turn()
