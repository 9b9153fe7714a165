"""Each family against transformers, over prefill, chunked prefill and decode, on whatever device there is."""

import random

import pytest
import torch

from cypris_proto.sampling import Sampling
from tests.support.local_engine import LocalEngine
from tests.support.models import VOCAB, edit_json, reference_logprobs, write_tiny_model

SCORED = Sampling(temperature=0, logprobs=VOCAB, prompt_logprobs=VOCAB)
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128}
MIXED_LAYERS = ["full_attention", "sliding_attention"]

FAMILIES = {
    "llama 2": ("llama", {"num_key_value_heads": 4}),
    "llama 3": ("llama", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e4, **LLAMA3}}),
    "llama, tied, with biases": ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
    "llama, linear rope": ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 3.0}}),
    "llama, dynamic rope": ("llama", {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}),
    "mistral": ("mistral", {"sliding_window": None, "head_dim": 24}),
    "mistral, sliding": ("mistral", {"sliding_window": 20}),
    "mistral, some layers sliding": ("ministral", {"sliding_window": 20, "head_dim": 16, "layer_types": MIXED_LAYERS}),
    "qwen2, yarn": ("qwen2", {"rope_parameters": YARN}),
    "qwen2, some layers sliding": (
        "qwen2",
        {"num_hidden_layers": 5, "use_sliding_window": True, "sliding_window": 20, "max_window_layers": 2},
    ),
    "qwen3": ("qwen3", {"head_dim": 32, "tie_word_embeddings": True}),
}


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
    assert results[3].cached_tokens == 128


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match_transformers(family, tmp_path):
    model_type, settings = FAMILIES[family]
    reference = write_tiny_model(tmp_path, model_type, **settings)
    assert_matches(LocalEngine(tmp_path, dtype="float32"), reference)


@pytest.mark.parametrize("type_key", ["type", "rope_type"])
def test_the_config_spellings_of_transformers_4(type_key, tmp_path):
    reference = write_tiny_model(tmp_path, **FAMILIES["llama 3"][1])
    old = {"rope_theta": 50000, "rope_scaling": {type_key: "llama3", **LLAMA3}, "torch_dtype": "float32"}
    edit_json(tmp_path / "config.json", rope_parameters=..., dtype=..., head_dim=..., mlp_bias=..., **old)
    assert_matches(LocalEngine(tmp_path, dtype="float32"), reference)


def test_rope_options_replace_the_configs(tmp_path):
    reference = write_tiny_model(tmp_path, rope_parameters=YARN | {"rope_theta": 777.0})
    edit_json(tmp_path / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 1e4})
    scaling = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 128}
    assert_matches(LocalEngine(tmp_path, dtype="float32", rope_scaling=scaling, rope_theta=777), reference)


def test_dynamic_rope_beyond_the_trained_length_matches_at_the_served_length(tmp_path):
    reference = write_tiny_model(tmp_path, max_position_embeddings=128, **FAMILIES["llama, dynamic rope"][1])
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
