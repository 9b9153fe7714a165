"""GGUF's tensors and config, against the gguf library and transformers, on whatever device there is."""

import itertools
import random
import struct

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from cypris_proto.errors import StartupError
from cypris_workers.formats import quantized
from tests.support.gguf_files import BLOCK_TYPES, encode_model, largest_error, write_gguf
from tests.support.loaded import load, weights_of
from tests.support.models import write_tiny_model

WIDE = {"hidden_size": 256, "intermediate_size": 512}
FLATTENED = (Type.Q4_K, Type.Q5_K, Type.IQ4_XS)  # The product of their two scales is rounded to float16.
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
LINEAR = {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 3.0}}
OLD_LINEAR = {"llama.rope.scaling.type": None, "llama.rope.scaling.factor": None, "llama.rope.scale_linear": 3.0}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128, "beta_fast": 8}
DOWN = "blk.1.ffn_down.weight"

FAMILIES = {
    "llama, tied, with biases": ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}, {}),
    "llama, linear rope": ("llama", LINEAR, {}),
    "llama, linear rope by its old key": ("llama", LINEAR, OLD_LINEAR),
    "mistral": ("mistral", {"sliding_window": None, "head_dim": 24}, {}),
    "qwen2, yarn": ("qwen2", {"rope_parameters": YARN}, {"qwen2.attention.key_length": None}),
    "qwen3": ("qwen3", {"head_dim": 32}, {}),
}


@pytest.fixture
def model(tmp_path):
    return write_tiny_model(tmp_path / "original")


@pytest.mark.parametrize("kind", [*BLOCK_TYPES, Type.F16, Type.BF16, Type.F32], ids=lambda kind: kind.name)
def test_each_type_gives_the_librarys_weights_and_keeps_its_size(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(quantized, "READ_AT_ONCE", 1)  # Pieces of 256 rows, which cut through heads of 96.
    reference = write_tiny_model(tmp_path, head_dim=96, num_attention_heads=8, num_hidden_layers=1, **WIDE)
    path = write_gguf(tmp_path / "model.gguf", reference, lambda key: kind)
    description, model = load(path, dtype={Type.F32: "float32"}.get(kind, "auto"))

    assert description.dtype == {Type.BF16: "bfloat16", Type.F32: "float32"}.get(kind, "float16")
    assert description.ranks[0].memory.weights < 1.15 * path.stat().st_size
    weights = weights_of(model)
    for name, expected in reference.named_parameters():
        if expected.dim() == 2:
            error = (weights[name] - expected).abs().max() / expected.abs().max()
            assert error <= (1e-3 if kind in FLATTENED else 1e-6), name


@pytest.mark.parametrize("kind", [*BLOCK_TYPES, Type.F16], ids=lambda kind: kind.name)
def test_each_type_is_cut_inside_its_blocks(kind, tmp_path):
    """Five ranks have one or two heads of 96, or of 24, which also cuts the runs of 16 that share a step."""
    heads = {"head_dim": 24, "num_attention_heads": 32} if kind in (Type.Q2_K, Type.Q3_K) else {"head_dim": 96}
    reference = write_tiny_model(tmp_path, **{"num_attention_heads": 8, "num_hidden_layers": 1} | heads | WIDE)
    path = write_gguf(tmp_path / "model.gguf", reference, lambda key: kind)
    assert largest_error(path, reference, ranks=5) < (2e-2 if kind in FLATTENED else 2e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match_transformers(family, tmp_path):
    model_type, settings, metadata = FAMILIES[family]
    reference = write_tiny_model(tmp_path, model_type, **settings)
    assert largest_error(write_gguf(tmp_path / "model.gguf", reference, metadata=metadata), reference) < 1e-3


def test_llama_3_has_its_scaling_only_as_a_tensor(tmp_path):
    reference = write_tiny_model(tmp_path, rope_parameters={"rope_type": "llama3", "rope_theta": 5e4, **LLAMA3})
    divisors = 5e4 ** -(torch.arange(8) / 8) / reference.model.rotary_emb.inv_freq
    path = write_gguf(tmp_path / "model.gguf", reference, tensors={"rope_freqs.weight": divisors.numpy()})
    assert largest_error(path, reference) < 1e-3


def test_a_llama_may_have_biases_on_q_k_and_v_alone(tmp_path):
    reference = write_tiny_model(tmp_path, attention_bias=True, num_hidden_layers=1)
    reference.model.layers[0].self_attn.o_proj.bias = None
    assert largest_error(write_gguf(tmp_path / "model.gguf", reference), reference) < 1e-3


def test_q_k_and_v_may_be_one_tensor(tmp_path):
    def types(key):
        return Type.Q8_0

    reference = write_tiny_model(tmp_path, attention_bias=True, num_hidden_layers=1)
    encoded, tensors = dict(encode_model(reference, types)), {}
    for suffix in ("weight", "bias"):
        keys = [f"blk.0.attn_{part}.{suffix}" for part in "qkv"]
        joined = np.concatenate([encoded[key][0] for key in keys]), encoded[keys[0]][1]
        tensors |= dict.fromkeys(keys) | {f"blk.0.attn_qkv.{suffix}": joined}
    assert largest_error(write_gguf(tmp_path / "model.gguf", reference, types, tensors=tensors), reference) < 1e-3


@pytest.mark.parametrize("tied", [False, True])
def test_types_mix_within_a_layer(tied, tmp_path):
    reference = write_tiny_model(tmp_path, tie_word_embeddings=tied, **WIDE)
    for matrix in (parameter for parameter in reference.parameters() if parameter.dim() == 2):
        matrix /= 4
    kinds = itertools.cycle([Type.Q6_K, Type.F16, *BLOCK_TYPES][:: -1 if tied else 1])
    assert largest_error(write_gguf(tmp_path / "model.gguf", reference, lambda key: next(kinds)), reference) < 0.03


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({DOWN: None}, f"model.gguf lacks {DOWN}"),
        ({"token_embd.weight": None}, "model.gguf lacks token_embd.weight"),
        ({DOWN: np.ones((64, 64), "f")}, rf"{DOWN} in model.gguf has shape \[64, 64\]"),
        ({"blk.0.attn_q.weight": np.ones((60, 64), "f")}, r"attn_q.weight in model.gguf has shape \[60, 64\]"),
        ({DOWN: (np.ones((64, 66), "B"), Type.IQ2_XXS)}, f"{DOWN} in model.gguf has the type IQ2_XXS"),
        ({DOWN: np.ones((64, 128), "i")}, f"{DOWN} in model.gguf has the type I32"),
        ({DOWN: (np.ones((64, 128), "b"), Type.Q4_K)}, f"{DOWN} in model.gguf .* whole Q4_K blocks"),
        ({"blk.0.attn_sinks.weight": np.ones(4, "f")}, r"blk.0.attn_sinks.weight \(model.gguf\)"),
        ({"rope_freqs.weight": np.zeros(8, "f")}, "rope_freqs.weight in model.gguf"),
    ],
)
def test_wrong_tensors_are_named(model, tensors, cause, tmp_path):
    with pytest.raises(StartupError, match=cause):
        load(write_gguf(tmp_path / "model.gguf", model, tensors=tensors))


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [
        ({"general.architecture": "persimmon"}, "the architecture 'persimmon'; .* llama, .*gemma2, .*jamba"),
        ({"general.type": "adapter"}, "is not a model"),
        ({"llama.expert_count": 8}, "lacks llama.expert_used_count"),
        ({"llama.block_count": 10**7}, "claims 10000000 layers"),
        ({"llama.embedding_length": None}, "lacks llama.embedding_length"),
        ({"llama.feed_forward_length": [128, 64]}, "llama.feed_forward_length in .* is not valid"),
        ({"llama.attention.head_count": 0}, "llama.attention.head_count in .* is not valid"),
        ({"llama.attention.head_count_kv": 3}, "over 3 KV heads"),
        ({"llama.rope.dimension_count": 8}, "llama.rope.dimension_count in .* is 8"),
        ({"llama.rope.scaling.type": "longrope"}, "longrope"),
    ],
)
def test_wrong_metadata_is_named(model, metadata, cause, tmp_path):
    with pytest.raises(StartupError, match=cause) as failure:
        load(write_gguf(tmp_path / "model.gguf", model, metadata=metadata))
    assert "model.gguf" in str(failure.value)


def overwrite(data, after, skipped, number):
    place = data.index(after) + len(after) + skipped
    return data[:place] + struct.pack("<Q", number) + data[place + 8 :]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-100], "cut short: it ends before output.weight"),
        (lambda data: data[:2000], "cut short or damaged at tokenizer.ggml.tokens"),
        (lambda data: data[:6], "cut short or damaged at its header"),
        (lambda data: b"", "not a GGUF file"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "a Git LFS pointer"),
        (lambda data: b"GGUF\0\0\0\3" + data[8:], "big-endian"),
        (lambda data: overwrite(data, b"GGUF", 4, 2**60), f"a count of {2**60}"),
        (
            lambda data: overwrite(data, b"ggml.tokens", 8, 2**40),
            f"tokenizer.ggml.tokens: it claims a count of {2**40}",
        ),
        (lambda data: overwrite(data, b"chat_template", 4, 2**63), "tokenizer.chat_template: a string runs past"),
        (lambda data: overwrite(data, DOWN.encode(), 4, 2**62), f"it ends before {DOWN}"),
        (lambda data: overwrite(data, DOWN.encode(), 24, 32), f"{DOWN} overlaps"),
    ],
)
def test_damaged_files_are_named(model, damage, cause, tmp_path):
    path = write_gguf(tmp_path / "model.gguf", model)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(StartupError, match=f"model.gguf.*{cause}"):
        load(path)


def test_any_damage_to_the_header_loads_or_is_refused(model, tmp_path):
    path = write_gguf(tmp_path / "model.gguf", model, lambda key: Type.Q8_0)
    data, rng, refused = path.read_bytes(), random.Random(0), 0
    tokens, tensors = data.index(b"<s>"), data.index(b"tokenizer.ggml.bos")
    places = [*range(tokens), *range(tensors, gguf.GGUFReader(path).data_offset)]
    for place in rng.sample(places, 200):
        path.write_bytes(data[:place] + bytes([rng.choice([0, 1, 255, rng.randrange(256)])]) + data[place + 1 :])
        try:
            load(path, device="cpu")
        except StartupError:
            refused += 1
    assert 100 < refused < 200
