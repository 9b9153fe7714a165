"""Each family from GGUF, against transformers."""

import itertools
import os

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from cypris_kernels.packed.layout import Packed
from cypris_proto.errors import StartupError
from cypris_workers.checkpoint.gguf.header import read_header
from cypris_workers.formats.gguf import BlockType
from cypris_workers.layers.parameters import MatrixBank
from tests.support.forecast import outline
from tests.support.gguf_families import CASES, changed
from tests.support.gguf_files import encode_model, largest_error, write_gguf
from tests.support.loaded import describe, load, open_loader
from tests.support.models import write_tiny_model


def tiny(folder, name, **changes):
    model_type, settings = changed(name, **changes)
    return write_tiny_model(folder / "original", model_type, **settings)


def quantized(model, kind=Type.Q8_0):
    """The matrices whose rows are whole blocks."""
    widths = {key: data.shape[-1] for key, (data, _) in encode_model(model)}
    return lambda key: Type.F32 if widths[key] % 32 else kind


def long_rope(model):
    rope = getattr(model.config, "rope_parameters", None) or {}
    if "long_factor" not in rope:
        return {}
    tensors = {f"rope_factors_{kind}.weight": np.array(rope[f"{kind}_factor"], "f") for kind in ("short", "long")}
    return {"tensors": tensors, "metadata": {"phi3.rope.scaling.attn_factor": model.model.rotary_emb.attention_scaling}}


def banks(model):
    return [weight for layer in model.modules() if isinstance(layer, MatrixBank) for weight in layer.stack]


@pytest.mark.parametrize("name", CASES)
def test_logits_match_transformers_and_the_header_is_enough_for_a_plan(name, tmp_path):
    model = tiny(tmp_path, name)
    path = write_gguf(tmp_path / "model.gguf", model, quantized(model), **long_rope(model))
    assert largest_error(path, model, max_model_len=256) < 2e-3

    loaded, original = describe(open_loader(path)), describe(open_loader(tmp_path / "original"))
    os.truncate(path, min(entry.start for entry in read_header(path)[1]))
    planned = outline(path).model
    assert (planned.parameters, planned.default_length) == (original.parameters, original.default_length)
    assert planned.ranks[0].memory.weights == loaded.ranks[0].memory.weights


@pytest.mark.parametrize("name", ["gemma 2", "nemotron", "gpt-oss", "jamba"])
def test_float16_scales_do_not_narrow_a_model_of_bfloat16(name, tmp_path):
    model = tiny(tmp_path, name)
    assert outline(write_gguf(tmp_path / "model.gguf", model, quantized(model))).model.dtype == "bfloat16"


def test_phi_3_takes_its_long_divisors_for_a_long_context(tmp_path):
    model = tiny(tmp_path, "phi-4-mini", original_max_position_embeddings=64)
    assert largest_error(write_gguf(tmp_path / "model.gguf", model, **long_rope(model)), model) < 1e-3


@pytest.mark.parametrize(
    ("name", "kind"),
    [("gpt-oss", Type.MXFP4), ("phi-3", Type.Q4_0), ("gpt-2", Type.Q5_1), ("deepseek v3", Type.Q8_0)],
)
def test_ranks_cut_joined_and_stacked_tensors(name, kind, tmp_path):
    model = tiny(tmp_path, name, **{"qk_nope_head_dim": 32} if "deepseek" in name else {})
    assert largest_error(write_gguf(tmp_path / "model.gguf", model, quantized(model, kind)), model, ranks=2) < 2e-3


def each_expert(stacks):
    split = {key.replace("_exps", f".{n}"): (own, kind) for key, (data, kind) in stacks for n, own in enumerate(data)}
    return {key: None for key, _ in stacks} | split


def gate_with_up(stacks):
    gates, ups = ([(key, value) for key, value in stacks if part in key] for part in ("_gate_", "_up_"))
    return {key: None for key, _ in gates + ups} | {
        key.replace("_gate_", "_gate_up_"): (np.concatenate([gate, up], axis=1), kind)
        for (key, (gate, kind)), (_, (up, _)) in zip(gates, ups, strict=True)
    }


@pytest.mark.parametrize("arrange", [lambda stacks: {}, each_expert, gate_with_up], ids=["stacked", "each", "joined"])
def test_experts_stay_packed_and_are_read_once(arrange, tmp_path, monkeypatch):
    def types(key):
        return Type.Q4_1 if "_exps" in key else Type.F32

    def counted(self, rows):
        read.append(rows.numel())
        return unpack(self, rows)

    model = tiny(tmp_path, "mixtral")
    stacks = [(key, value) for key, value in encode_model(model, types) if "_exps" in key]
    path = write_gguf(tmp_path / "model.gguf", model, types, tensors=arrange(stacks))
    assert largest_error(path, model) < 2e-3

    read, unpack = [], BlockType.unpack_rows
    monkeypatch.setattr(BlockType, "unpack_rows", counted)
    assert [type(weight) for weight in banks(load(path)[1])] == [Packed] * 4
    assert sum(read) == sum(data.nbytes for _, (data, _) in stacks)


def test_k_quants_mix_among_the_experts_projections(tmp_path):
    model = tiny(tmp_path, "mixtral", hidden_size=256, intermediate_size=256, num_experts_per_tok=4)
    kinds = itertools.cycle([Type.Q4_K, Type.Q6_K, Type.Q2_K, Type.Q3_K, Type.Q5_K, Type.IQ4_XS])
    for matrix in (parameter for parameter in model.parameters() if parameter.dim() == 2):
        matrix /= 4
    path = write_gguf(tmp_path / "model.gguf", model, lambda key: next(kinds) if "_exps" in key else Type.F32)
    assert largest_error(path, model) < 0.03
    assert {type(weight) for weight in banks(load(path)[1])} == {Packed}


@pytest.mark.parametrize("halves_too", [False, True])
def test_deepseek_has_its_expansion_whole_in_older_files(halves_too, tmp_path):
    model, tensors = tiny(tmp_path, "deepseek v2"), {}
    for index, layer in enumerate(model.model.layers):
        tensors[f"blk.{index}.attn_kv_b.weight"] = layer.self_attn.kv_b_proj.weight.numpy()
        tensors |= {} if halves_too else dict.fromkeys(f"blk.{index}.attn_{half}_b.weight" for half in "kv")
    lengths = {"key_length_mla": None, "value_length_mla": None, "key_length": 32, "value_length": 16}
    metadata = {f"deepseek2.attention.{key}": value for key, value in lengths.items()}
    assert largest_error(write_gguf(tmp_path / "model.gguf", model, metadata=metadata, tensors=tensors), model) < 1e-3


@pytest.mark.parametrize(
    ("name", "metadata", "tensors", "cause"),
    [
        ("mixtral", {}, {"blk.1.ffn_up_exps.weight": None}, "lacks blk.1.ffn_up_exps.weight"),
        ("mixtral", {"llama.expert_count": 5}, {}, r"has shape \[4, .* implies \[5, "),
        ("deepseek v2", {}, {"blk.0.attn_v_b.weight": None}, "lacks blk.0.attn_kv_b.weight"),
        ("deepseek v2", {}, {"blk.0.attn_v_b.weight": torch.ones(4, 8, 32).numpy()}, "attn_v_b.weight .* has shape"),
        ("deepseek v2", {"deepseek2.attention.temperature_scale": 0.1}, {}, "temperature_scale"),
        ("jamba", {"jamba.attention.head_count_kv": [2, 2, 0]}, {}, "attn layers at even intervals"),
        ("gemma 3", {"gemma3.attention.sliding_window_pattern": [True]}, {}, "sliding_window_pattern of 1 layers"),
        ("nemotron", {"nemotron.attention.key_length": 32}, {}, "misstates RoPE"),
    ],
)
def test_what_is_wrong_is_named(name, metadata, tensors, cause, tmp_path):
    path = write_gguf(tmp_path / "model.gguf", tiny(tmp_path, name), metadata=metadata, tensors=tensors)
    with pytest.raises(StartupError, match=cause) as failure:
        load(path)
    assert "model.gguf" in str(failure.value)
