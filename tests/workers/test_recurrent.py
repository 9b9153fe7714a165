"""Recurrent state and sliding windows in a tight pool, with the real runner against transformers."""

import pytest
import torch
from msgspec.structs import replace

from cypris_proto.errors import StartupError
from cypris_proto.sampling import Sampling
from tests.support.families import CASES
from tests.support.families.hybrid import DEEP_JAMBA
from tests.support.loaded import open_loader
from tests.support.local_engine import SMALL, LocalEngine
from tests.support.models import VOCAB, edit_json, reference_logprobs, write_tiny_model
from tests.workers.test_models import SCORED, random_prompts


@pytest.fixture(scope="module")
def jamba(tmp_path_factory):
    folder = tmp_path_factory.mktemp("jamba")
    return folder, write_tiny_model(folder, "jamba", **DEEP_JAMBA)


def largest_error(results, reference):
    errors = [result.errors_against(reference_logprobs(reference, result.tokens)) for result in results]
    return torch.cat(errors).abs().max()  # Python's max would drop a NaN.


def test_requests_are_preempted_and_inherit_pages_that_held_anything(jamba):
    folder, reference = jamba
    engine = LocalEngine(folder, replace(SMALL, pages=30), dtype="float32")
    with torch.inference_mode():
        engine.runner.network.kv_store.states[0].pool.fill_(torch.nan)
    results = engine.generate(random_prompts(3, 1, 20, 70, 2), 60, SCORED)
    assert engine.scheduler.preemptions and all(len(result.scores) == len(result.tokens) - 1 for result in results)
    assert {result.finish for result in results} == {"length"}
    assert largest_error(results, reference) < 1e-3


def test_state_stays_float32_in_the_pages_of_a_float8_cache(jamba):
    folder, reference = jamba
    engine = LocalEngine(folder, dtype="float32", kv_cache_dtype="fp8")
    assert engine.description.state_pages(16) == -(-3 * 128 * 19 * 4 // (16 * 2 * 2 * 16))
    (result,) = engine.generate(random_prompts(60), 10, SCORED)
    assert result.errors_against(reference_logprobs(reference, result.tokens)).abs().median() < 0.05


def test_bfloat16_is_as_close_to_float32_as_in_transformers(tmp_path):
    reference = write_tiny_model(tmp_path, "jamba", **DEEP_JAMBA | {"num_experts": 1})
    (result,) = LocalEngine(tmp_path, dtype="bfloat16").generate(random_prompts(100), 40, SCORED)
    exact = reference_logprobs(reference, result.tokens)
    theirs = reference_logprobs(reference.bfloat16(), result.tokens) - exact
    assert result.errors_against(exact).square().mean().sqrt() < 1.25 * theirs.square().mean().sqrt()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"attn_layer_offset": 9}, "no attention layer"),
        ({"mamba_d_conv": 17}, "<= 16.*mamba_d_conv"),
        ({"hidden_act": "gelu"}, "hidden_act"),
    ],
)
def test_refusals(changes, cause, jamba, tmp_path):
    (config := tmp_path / "config.json").write_text((jamba[0] / "config.json").read_text())
    edit_json(config, **changes)
    with pytest.raises(StartupError, match=cause):
        open_loader(tmp_path, load_format="dummy")


def test_a_context_longer_than_a_groups_share_of_the_pool(tmp_path):
    """Six groups with a window take 4 pages each, and the full one 16. Without windows, 40 pages hold 80 tokens."""
    reference = write_tiny_model(tmp_path, CASES["gemma 3"][0], **CASES["gemma 3"][1])
    engine = LocalEngine(tmp_path, replace(SMALL, step_tokens=24, pages=40), dtype="float32")
    (first,) = engine.generate(random_prompts(200), 20, SCORED)
    (second,) = engine.generate([first.tokens], 36, Sampling(temperature=0, logprobs=VOCAB))
    assert second.cached_tokens == 208 and largest_error([first, second], reference) < 1e-3
