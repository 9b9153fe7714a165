"""The options that make a model or a context fit, against transformers."""

import logging
import random

import pytest
import torch
import transformers
from msgspec.structs import replace

from cypris_kernels.cpu import cores
from cypris_proto.sampling import Sampling
from cypris_workers.device import describe_host
from cypris_workers.layers.parameters import matrix_layers
from tests.support.loaded import describe, offload_on_a_cpu, open_loader
from tests.support.local_engine import SMALL, LocalEngine, RanksEngine
from tests.support.models import VOCAB, edit_tensors, reference_logprobs, write_tiny_model
from tests.support.packers import EVEN, gptq, write_quantized

SCORED = Sampling(temperature=0, logprobs=VOCAB, prompt_logprobs=VOCAB)
GREEDY = Sampling(temperature=0, logprobs=VOCAB)


def prompt_of(length, seed=0):
    return random.Random(seed).choices(range(VOCAB), k=length)


def errors(engine, reference, prompt, sampling=SCORED):
    (result,) = engine.generate([prompt], 4, sampling)
    return result.errors_against(reference_logprobs(reference, result.tokens)).abs(), result


def test_a_length_beyond_the_trained_one_applies_yarn(tmp_path, caplog):
    write_tiny_model(tmp_path, max_position_embeddings=96)
    yarn = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 250 / 96, "original_max_position_embeddings": 96}
    reference = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, rope_parameters=yarn, max_position_embeddings=250
    )
    engine = LocalEngine(tmp_path, dtype="float32", max_model_len=250)
    assert engine.description.longest_length == 250 and "YaRN stretches them by 2.6" in caplog.text
    assert errors(engine, reference, prompt_of(200))[0].max() < 1e-3


@pytest.mark.parametrize(
    ("settings", "options", "reach"),
    [
        ({}, {"max_model_len": 96}, 96),
        ({}, {"max_model_len": 250, "rope_scaling": {"rope_type": "default"}}, 96),
        ({"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}}, {"max_model_len": 250}, 192),
    ],
)
def test_yarn_replaces_no_scaling_that_was_chosen(settings, options, reach, tmp_path, caplog):
    write_tiny_model(tmp_path, max_position_embeddings=96, **settings)
    with caplog.at_level(logging.WARNING):
        assert describe(open_loader(tmp_path, **options)).longest_length == reach
    assert "YaRN" not in caplog.text


def round_kv(model, dtype, scales):
    """From now on the model attends to keys and values that have been through the cache's type."""

    def attend(layer, queries, keys, values, *rest, **options):
        largest = torch.finfo(dtype).max
        rounded = [
            (part / scale).clamp(-largest, largest).to(dtype).float() * scale
            for part, scale in zip((keys, values), scales[layer.layer_idx][:, :, None, None], strict=True)
        ]
        return transformers.AttentionInterface()["sdpa"](layer, queries, *rounded, *rest, **options)

    transformers.AttentionInterface.register("rounding", attend)
    model.set_attn_implementation("rounding")


@pytest.mark.parametrize(("name", "dtype"), [("fp8", torch.float8_e4m3fn), ("fp8_e5m2", torch.float8_e5m2)])
@pytest.mark.parametrize("layout", [(1, 1), (2, 2)], ids=str)
def test_an_fp8_cache_rounds_as_transformers_would_with_the_checkpoints_scales(name, dtype, layout, tmp_path):
    """The scales are so small that many values saturate, which no other scale would match."""
    reference, scales = (
        write_tiny_model(tmp_path),
        torch.tensor([[4e-3, 2e-3], [3e-3, 5e-3]])[:, :, None].repeat(1, 1, 2),
    )
    scales[:, :, 1] *= 2
    names = {(layer, kind): f"model.layers.{layer}.self_attn.{'kv'[kind]}_scale" for layer in (0, 1) for kind in (0, 1)}
    edit_tensors(tmp_path, {name: scales[place] for place, name in names.items()})
    engine = RanksEngine(tmp_path, *layout, dtype="float32", kv_cache_dtype=name)
    (result,) = engine.generate([prompt_of(60)], 4, SCORED)
    plain = result.errors_against(reference_logprobs(reference, result.tokens)).abs()
    round_kv(reference, dtype, scales)
    ours = result.errors_against(reference_logprobs(reference, result.tokens)).abs()
    assert ours.median() < plain.median() / 20  # A value near a tie may round the other way.
    assert engine.description.ranks[0].memory.per_cached_token == 2 * 2 * 2 * 16 // (layout[0] * layout[1])


@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.parametrize("share", [0.01, 0.5, 2])
def test_offloaded_weights_give_the_same_logits_and_leave_the_device(quantized, share, tmp_path, monkeypatch):
    packer = gptq(order="own") if quantized else {}
    reference = write_quantized(tmp_path, packer, None, EVEN | {"num_hidden_layers": 6, "attention_bias": True})
    offload_on_a_cpu(monkeypatch)
    whole = describe(open_loader(tmp_path, dtype="float32")).ranks[0].memory.weights
    engine = LocalEngine(tmp_path, dtype="float32", cpu_offload_gb=share * whole / 2**30)
    memory = engine.description.ranks[0].memory
    assert min(share, 0.5) * whole <= memory.offloaded < (share + 0.1) * whole
    assert 0 < memory.weights - (whole - memory.offloaded) < 0.2 * whole
    homes = [weight for matrix in matrix_layers(engine.model).values() for weight in matrix.home or ()]
    assert homes and all((weight.order if quantized else weight).is_cpu for weight in homes)
    assert errors(engine, reference, prompt_of(100))[0].max() < 1e-3


@pytest.mark.parametrize("layout", [(1, 1), (2, 2)], ids=str)
def test_an_evicted_prompt_returns_from_the_swap_space(layout, tmp_path):
    reference = write_tiny_model(tmp_path)
    engine = RanksEngine(tmp_path, *layout, sizes=replace(SMALL, pages=8, host_pages=32), dtype="float32")
    for turn in range(2):
        for seed in range(3):
            error, result = errors(engine, reference, prompt_of(100, seed), GREEDY)
            assert error.max() < 1e-3 and result.cached_tokens == 96 * turn


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/pod", {"pod/memory.max": "max", "memory.max": "900", "memory.stat": "anon 200\nfile 500\nshmem 100"}),
        ("4:memory:/", {"memory/memory.limit_in_bytes": "900", "memory/memory.stat": "total_rss 300\ntotal_shmem 0"}),
    ],
)
def test_host_memory_ends_at_a_containers_limit(membership, files, tmp_path, monkeypatch):
    for name, text in {"memberships": membership, **files}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(cores, "MEMBERSHIPS", tmp_path / "memberships")
    monkeypatch.setattr(cores, "CGROUPS", tmp_path)
    assert describe_host().free_bytes == 600
