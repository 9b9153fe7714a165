"""What the metrics say of adapters and drafts, and what outlives a model."""

import dataclasses
import time
from types import SimpleNamespace

import pytest

from cypris_engine.drafting.drafting import Tally
from cypris_engine.metrics.collector import THROUGHPUT_SECONDS
from cypris_proto.engine_messages import Asked
from cypris_proto.sampling import INVALID_TOKEN
from tests.support.serving_rig import US, ServingRig, samples_of


def values_of(rig, *names):
    samples = samples_of(rig.metrics)
    return [samples[name].value for name in names]


def test_a_request_that_is_submitted_again_counts_once():
    rig = ServingRig()
    first = rig.submit(None, max_tokens=30)
    while len(rig.tokens(first)) < 5:
        rig.turn()
    rig.serving.abort(US, first, "later")
    rig.submit(None, max_tokens=30, output=rig.tokens(first))
    rig.finish()
    totals = "prompt_tokens_total", "generation_tokens_total", "request_generation_tokens_sum"
    assert values_of(rig, *totals) == [3, 30, 30]
    assert values_of(rig, "time_to_first_token_seconds_count", "e2e_request_latency_seconds_count") == [1, 1]
    assert rig.metrics.successes == 1 and b'finished_reason="abort",model_name="base"} 0.0' in rig.metrics.exposition()


def test_choices_count_once_for_each_prompt():
    rig = ServingRig()
    rig.metrics.record_asked(Asked(prompts=3, n=2, best_of=5))
    assert values_of(rig, "request_params_n_count", "request_params_n_sum", "request_params_best_of_sum") == [3, 6, 15]


@pytest.mark.parametrize(("sampling", "count"), [({}, 1), ({"banned_tokens": [2]}, 1), ({"allowed_tokens": [2]}, 0)])
def test_logits_that_are_not_finite_are_counted_unless_bans_may_be_the_cause(sampling, count):
    rig = ServingRig()
    rig.submit(None, max_tokens=1, **sampling)
    rig.turn()
    rig.ranks.reports[0].message.tokens[0] = [INVALID_TOKEN]
    rig.finish()
    assert values_of(rig, "requests_not_finite_total") == [count]


def test_a_router_sees_which_loras_run_and_which_wait():
    rig = ServingRig(max_loras=1)
    adapters = [rig.load(name) for name in ('a"\\', "b,c", "d")] + [rig.load("soft", "prompt", "soft prompt")]
    for adapter in (*adapters, adapters[0], None):
        rig.submit(adapter, max_tokens=50)
    rig.turn()
    samples = samples_of(rig.metrics)
    info = samples["lora_requests_info"]
    labels = {"max_lora": "1", "running_lora_adapters": 'a"\\', "waiting_lora_adapters": "b%2Cc,d"}
    assert info.labels == {"model_name": "base", **labels} and info.value == pytest.approx(time.time(), abs=60)
    assert (samples["num_requests_running"].value, samples["num_requests_waiting"].value) == (4, 2)
    rig.finish()
    assert samples_of(rig.metrics)["prompt_tokens_total"].value == 6 * 3  # Virtual tokens do not count.


def test_a_plain_model_has_no_metrics_of_adapters_or_drafts():
    assert not [name for name in samples_of(ServingRig(enable_lora=False).metrics) if "lora" in name or "spec" in name]


def test_tokens_that_come_together_share_the_time_since_the_last():
    rig = ServingRig()
    rig.submit(None)
    (request,) = rig.serving.gauges.requests
    for count, now in ((1, 10.0), (4, 10.2), (1, 10.3)):
        rig.metrics.record_tokens(request, count, now)
    samples = samples_of(rig.metrics)
    assert samples["inter_token_latency_seconds_count"].value == 5
    assert samples["inter_token_latency_seconds_sum"].value == pytest.approx(0.3)


def test_acceptance_is_counted_logged_and_kept_when_the_model_goes(caplog):
    rig, drafting = ServingRig(), SimpleNamespace(tally=Tally(verifications=10, drafted=40, accepted=30))
    gauges = dataclasses.replace(rig.serving.gauges, drafting=drafting)
    rig.metrics.watch(gauges)
    rig.submit(None)
    rig.finish()
    with caplog.at_level("INFO"):
        rig.metrics.roll_throughput(time.monotonic() + THROUGHPUT_SECONDS)
    assert "75% of 40 drafts accepted" in caplog.text
    rig.metrics.stop_watching()
    assert samples_of(rig.metrics)["generation_tokens_total"].value == 4
    rig.metrics.watch(gauges)
    values = {name: each.value for name, each in samples_of(rig.metrics).items() if name.startswith("spec_decode_")}
    assert {name.removeprefix("spec_decode_"): value for name, value in values.items()} == {
        "num_drafts_total": 20,
        "num_draft_tokens_total": 80,
        "num_accepted_tokens_total": 60,
        "num_emitted_tokens_total": 80,
        "draft_acceptance_rate": 0.75,
        "efficiency": 0.8,
    }
