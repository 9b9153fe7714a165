"""The prefix cache's host tier. The fake worker checks every swap, and every page that is read afterwards."""

import pytest

from cypris_engine.metrics.collector import Metrics
from cypris_engine.metrics.gauges import Gauges
from cypris_proto.config import EngineConfig
from cypris_proto.description import Sizes
from cypris_proto.sampling import INVALID_TOKEN
from tests.support.scheduler_rig import Rig, alone
from tests.support.serving_rig import samples_of

CHAT, OTHER, THIRD = ([token] * 41 for token in (1, 2, 3))  # Ten full pages each. One chat fills the device.


def sizes_with(host_pages, groups=1, step_tokens=16):
    return Sizes(44, rows=4, step_tokens=step_tokens, page_size=4, pages=11 * groups, host_pages=host_pages)


def serve(rig, *prompts, **fields):
    """One after another. Returns the last request."""
    for prompt in prompts:
        rig.steps.clear()
        request = rig.add(prompt, 1, **fields)
        rig.finish()
    return request


def saves(step):
    return sum(write > 0 for _, write, _ in step.swaps)


def restores(step):
    return sum(read > 0 for _, _, read in step.swaps)


def test_without_slots_an_evicted_chat_is_computed_again():
    rig = Rig(sizes_with(0))
    assert serve(rig, CHAT, OTHER, CHAT).cached_tokens == 0
    assert not any(step.swaps for step in rig.steps)


def test_an_evicted_chat_returns_in_one_step():
    rig = Rig(sizes_with(20))
    request = serve(rig, CHAT, OTHER, CHAT)
    assert rig.outputs[request][0].cached_tokens == 40
    assert [(step.counts, saves(step), restores(step)) for step in rig.steps] == [([1], 10, 10)]


def test_a_page_is_saved_only_once():
    rig = Rig(sizes_with(20))
    serve(rig, CHAT, OTHER, CHAT, OTHER)
    assert [(saves(step), restores(step)) for step in rig.steps] == [(0, 10)]


def test_choices_of_one_prompt_restore_it_once():
    rig = Rig(Sizes(44, rows=4, step_tokens=16, page_size=4, pages=13, host_pages=40))
    serve(rig, CHAT, OTHER, THIRD)
    rig.steps.clear()
    choices = [rig.add(CHAT, 1) for _ in range(3)]
    rig.finish()
    assert [choice.cached_tokens for choice in choices] == [40] * 3
    assert list(map(restores, rig.steps)) == [10]


@pytest.mark.parametrize("step_tokens", [4, 44])
@pytest.mark.parametrize("groups", [1, 2])
def test_a_tier_smaller_than_a_chat_keeps_its_beginning(groups, step_tokens):
    rig = Rig(sizes_with(4 * groups, groups, step_tokens), windows=[None] * groups)
    assert serve(rig, CHAT, OTHER, CHAT).cached_tokens == 16


def test_a_full_tier_gives_up_no_slot_that_the_step_reads():
    rig = Rig(sizes_with(13))
    assert serve(rig, CHAT, OTHER, CHAT).cached_tokens == 40
    assert list(map(saves, rig.steps)) == [3]
    assert serve(rig, OTHER).cached_tokens == 12


def test_the_least_recently_used_slots_go_first():
    rig = Rig(sizes_with(30))
    serve(rig, CHAT, OTHER, THIRD, CHAT, [4] * 41, [5] * 41)
    assert [rig.cache.match(request) for request in rig.requests[:3]] == [40, 0, 40]


def test_a_chat_that_the_step_is_still_saving_returns_in_the_next():
    rig = Rig(Sizes(100, rows=4, step_tokens=64, page_size=1, pages=60, host_pages=100), depth=1)
    serve(rig, CHAT, [2] * 19)
    rig.steps.clear()
    rig.add([3] * 3, 10)  # Each of its tokens evicts a page.
    chat = rig.add(CHAT, 1)
    rig.finish()
    assert chat.cached_tokens == 40
    assert [(len(step.rows), restores(step)) for step in rig.steps[:2]] == [(1, 0), (2, 2)]


def test_a_sliding_window_restores_only_the_pages_that_it_reads():
    rig = Rig(sizes_with(100, groups=2), windows=[None, 8])
    assert serve(rig, CHAT, OTHER, THIRD, CHAT).cached_tokens == 40
    assert list(map(restores, rig.steps)) == [10 + 2]


def test_a_hit_ends_before_a_whole_span_and_needs_the_same_salt():
    rig = Rig(sizes_with(100))
    assert serve(rig, CHAT, OTHER, CHAT, cache_salt="tenant").cached_tokens == 40
    assert serve(rig, OTHER).cached_tokens == 0
    assert serve(rig, CHAT, cache_salt="tenant", whole_spans=[(30, 41)]).cached_tokens == 28


def test_a_preempted_request_comes_back_from_the_host():
    computed = []
    for host_pages in (0, 100):
        rig = Rig(sizes_with(host_pages))
        requests = [rig.add([token], 43) for token in (1, 2)]
        rig.finish()
        assert rig.scheduler.preemptions and all(rig.tokens(request) == alone(request)[0] for request in requests)
        computed.append(sum(sum(step.counts) for step in rig.steps) - 2 * 43)
    assert computed[0] >= 20 and computed[1] < 4


def test_logits_that_are_not_finite_clear_both_tiers():
    rig = Rig(sizes_with(100))
    serve(rig, CHAT, OTHER)
    failed = rig.add(CHAT, 1)
    assert restores(rig.send()) == 10
    rig.under_way[0].tokens[0] = [INVALID_TOKEN]
    rig.finish()
    assert rig.outputs[failed][0].finish == "error"
    assert [serve(rig, prompt).cached_tokens for prompt in (OTHER, CHAT)] == [40, 0]


def test_a_request_that_fails_after_its_preemption_leaves_no_pages():
    rig = Rig(Sizes(44, rows=4, step_tokens=16, page_size=4, pages=12, host_pages=100))
    _, failed = rig.add([1], 43), rig.add([2], 43)
    while rig.send() and not rig.scheduler.preemptions:
        while len(rig.under_way) > 1:
            rig.receive()
    rig.under_way[0].tokens[1] = [INVALID_TOKEN]
    assert failed.row is None and rig.cache.match(failed)
    rig.finish()
    assert rig.outputs[failed][-1].finish == "error" and not rig.cache.match(failed)


def test_metrics_tell_the_tiers_apart():
    sizes = sizes_with(40)
    rig = Rig(sizes)
    serve(rig, CHAT, OTHER[:17], CHAT)  # The short one evicts the chat's last four pages.
    metrics = Metrics(EngineConfig())
    metrics.watch(Gauges("model", sizes, rig.scheduler, []))
    for request in rig.requests:
        metrics.record_tokens(request, 1, now=request.times.admitted)
    samples = samples_of(metrics)
    assert samples["prefix_cache_hits_total"].value == 40
    assert samples["gpu_prefix_cache_hit_rate"].value == 24 / 99
    assert samples["cpu_prefix_cache_hit_rate"].value == 16 / 99
    assert samples["cpu_cache_usage_perc"].value == 8 / 40
    assert samples["cache_config_info"].labels["num_cpu_blocks"] == "40"
