"""A tiny model of each family as llama.cpp's converter writes it, against transformers and llama.cpp itself."""

import random

import pytest

from cypris_proto.sampling import Sampling
from tests.formats.llama_cpp import convert_tiny, llama_server, quantize
from tests.support.gguf_families import changed
from tests.support.gguf_files import largest_error
from tests.support.local_engine import LocalEngine
from tests.support.models import VOCAB, edit_json, write_tiny_model

pytestmark = pytest.mark.formats


NARROW = {"hidden_size": 32, "intermediate_size": 32}
# llama.cpp knows some traits by the number of layers.
RUN_ALIKE = {
    **{
        name: changed(name) for name in ("gemma 2", "gemma 3", "nemotron", "gpt-2", "mixtral", "qwen2-moe", "qwen3-moe")
    },
    "phi-4-mini": changed("phi-4-mini", original_max_position_embeddings=64),
    "command-r": changed("command-r+", use_qk_norm=False),
    "command-r+": changed("command-r+", num_hidden_layers=64, num_attention_heads=4, **NARROW),
    "gemma 2 27b": changed("gemma 2", num_hidden_layers=46, query_pre_attn_scalar=8, **NARROW),
    "gemma 3 27b": changed("gemma 3", num_hidden_layers=62, query_pre_attn_scalar=8, **NARROW),
    "gpt-oss without yarn": changed("gpt-oss", rope_parameters={"rope_type": "default", "rope_theta": 1e4}),
    "deepseek v2": changed("deepseek v2", topk_method="greedy", n_group=1, topk_group=1),
    "deepseek v3": changed("deepseek v3", scoring_func="sigmoid"),
    "jamba": changed("jamba", mamba_expand=2),
}
# Here llama.cpp departs from the models: it rounds YaRN's ramp, ignores a window, and rates groups as V3 does.
CASES = RUN_ALIKE | {"gpt-oss": changed("gpt-oss"), "phi-3": changed("phi-3"), "v2's groups": changed("deepseek v2")}


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    folders, models = {name: tmp_path_factory.mktemp("family") for name in CASES}, {}
    for name, (model_type, settings) in CASES.items():
        model = models[name] = write_tiny_model(folders[name], model_type, **settings)
        if model.config.num_hidden_layers > 8:  # Deep random models magnify rounding.
            for key, parameter in model.named_parameters():
                parameter /= 8 if any(part in key for part in ("o_proj", "down_proj")) else 1
                parameter -= 0.9 + parameter if "post_" in key else 0
            model.save_pretrained(folders[name])
        edit_json(folders[name] / "config.json", **published_keys(model.config))
    convert_tiny(folders.values())
    return lambda name: (folders[name] / "model.gguf", models[name])


def published_keys(config):
    """The converter reads some that transformers no longer writes."""
    rope = getattr(config, "rope_parameters", None) or {}
    share = rope.get("partial_rotary_factor", ...)
    keys = {"n_ctx": config.max_position_embeddings, "partial_rotary_factor": share}
    return keys | ({"rope_scaling": rope} if "long_factor" in rope else {})


@pytest.mark.parametrize("name", CASES)
def test_logits_match_transformers(name, converted):
    assert largest_error(*converted(name)) < 1e-3


def assert_runs_alike(path, theirs, tolerance):
    prompts = [random.Random(seed).choices(range(2, VOCAB), k=40 * seed) for seed in (1, 2, 3)]
    results = LocalEngine(path, dtype="float32").generate(prompts, 1, Sampling(temperature=0, logprobs=VOCAB))
    with llama_server(theirs) as post:
        for prompt, result in zip(prompts, results, strict=True):
            reply = post("/completion", prompt=prompt, n_predict=1, temperature=0, n_probs=32, cache_prompt=False)
            expected = {each["id"]: each["logprob"] for each in reply["completion_probabilities"][0]["top_logprobs"]}
            ours = dict(zip(result.scores[0].top_ids, result.scores[0].top_logprobs, strict=True))
            assert {token: ours[token] for token in expected} == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize("name", RUN_ALIKE)
def test_logits_match_llama_cpps(name, converted):
    """Its GELU is a table of float16."""
    path, _ = converted(name)
    assert_runs_alike(path, path, 1e-2 if name.startswith(("gemma", "gpt-2")) else 1e-3)


@pytest.mark.parametrize(("name", "kind"), [("gpt-oss without yarn", "MXFP4_MOE"), ("mixtral", "Q4_0")])
def test_experts_that_it_quantized(name, kind, converted):
    path = quantize(converted(name)[0], kind)
    assert_runs_alike(path, quantize(path, "F32"), 1e-3)
