"""Each family against transformers, over prefill, chunked prefill and decode, on whatever device there is."""

import random

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from cypris_proto.sampling import Sampling
from tests.support.families import CASES, NATIVE
from tests.support.families.dense import LLAMA3, YARN
from tests.support.local_engine import LocalEngine, RanksEngine
from tests.support.models import VOCAB, corrections_of, edit_json, reference_logprobs, write_tiny_model

SCORED = Sampling(temperature=0, logprobs=VOCAB, prompt_logprobs=VOCAB)


def random_prompts(*lengths):
    rng = random.Random(0)
    return [rng.choices(range(VOCAB), k=length) for length in lengths]


def assert_matches(engine, reference):
    prompts = random_prompts(1, 5, 17, 130, 48)
    for sampling in (SCORED, Sampling(temperature=0, logprobs=VOCAB)):  # The second pass hits the cache.
        results = engine.generate(prompts, 24, sampling)
        for prompt, result in zip(prompts, results, strict=True):
            logprobs = reference_logprobs(reference, result.tokens)
            assert len(result.scores) == (len(result.tokens) - 1 if sampling is SCORED else 24)
            assert result.errors_against(logprobs).abs().max() < 1e-3
            assert result.tokens[len(prompt) :] == logprobs[-24:].argmax(1).tolist()
    assert results[3].cached_tokens == (0 if engine.description.layer_groups[-1].recurrent else 128)


@pytest.mark.parametrize("family", CASES)
def test_logits_match_transformers(family, tmp_path):
    model_type, settings = CASES[family]
    reference = write_tiny_model(tmp_path, model_type, **settings)
    assert_matches(engine := LocalEngine(tmp_path, dtype="float32"), reference)
    assert engine.description.parameters == reference.num_parameters() + sum(map(len, corrections_of(reference)))
    assert engine.model.is_capturable


@pytest.mark.parametrize("family", NATIVE)
def test_three_ranks_by_two_stages_match_transformers(family, tmp_path):
    model_type, settings = CASES[family]
    reference = write_tiny_model(tmp_path, model_type, **settings)
    engine = RanksEngine(tmp_path, min(3, reference.config.num_attention_heads), stages=2, dtype="float32")
    for result in engine.generate(random_prompts(60, 3), 3, SCORED):
        assert result.errors_against(reference_logprobs(reference, result.tokens)).abs().max() < 1e-3


@pytest.mark.parametrize("family", ["jamba", "deepseek v3", "olmoe: experts"])
def test_nothing_keeps_the_cache_that_the_full_one_replaces(family, tmp_path):
    """A card has no room for both."""
    model_type, settings = CASES[family]
    write_tiny_model(tmp_path, model_type, **settings)
    (engine := LocalEngine(tmp_path, graphs=False, dtype="float32")).generate(random_prompts(3), 2, SCORED)
    replaced = StorageWeakRef(engine.runner.network.kv_store._words.untyped_storage())
    engine.runner.network.kv_store.fill_out()
    assert replaced.expired()


@pytest.mark.parametrize("type_key", ["type", "rope_type"])
def test_the_config_spellings_of_transformers_4(type_key, tmp_path):
    reference = write_tiny_model(tmp_path, **CASES["llama 3"][1])
    old = {"rope_theta": 50000, "rope_scaling": {type_key: "llama3", **LLAMA3}, "torch_dtype": "float32"}
    edit_json(tmp_path / "config.json", rope_parameters=..., dtype=..., head_dim=..., mlp_bias=..., **old)
    assert_matches(LocalEngine(tmp_path, dtype="float32"), reference)


def test_rope_options_replace_the_configs(tmp_path):
    reference = write_tiny_model(tmp_path, rope_parameters=YARN | {"rope_theta": 777.0})
    edit_json(tmp_path / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 1e4})
    scaling = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 128}
    assert_matches(LocalEngine(tmp_path, dtype="float32", rope_scaling=scaling, rope_theta=777), reference)


def test_dynamic_rope_beyond_the_trained_length_matches_at_the_served_length(tmp_path):
    reference = write_tiny_model(tmp_path, max_position_embeddings=128, **CASES["llama, dynamic rope"][1])
    engine = LocalEngine(tmp_path, dtype="float32")
    assert (engine.description.default_length, engine.description.longest_length) == (128, 256)
    (result,) = engine.generate(random_prompts(256), 0, SCORED)
    assert result.errors_against(reference_logprobs(reference, [*result.tokens, 0])[:-1]).abs().max() < 1e-3


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_sixteen_bits_are_as_close_to_float32_as_in_transformers(dtype, tmp_path):
    reference = write_tiny_model(tmp_path, "qwen3", head_dim=32)
    (result,) = LocalEngine(tmp_path, dtype=dtype).generate(random_prompts(100), 40, SCORED)
    exact = reference_logprobs(reference, result.tokens)
    theirs = reference_logprobs(reference.to(getattr(torch, dtype)), result.tokens) - exact
    assert result.errors_against(exact).square().mean().sqrt() < 1.25 * theirs.square().mean().sqrt()
