"""Each quantized layout against transformers on the weights that it stands for, on whatever device there is."""

import json
import logging
import math
import random
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from cypris_kernels.packed.layout import Packed
from cypris_proto.description import Sizes
from cypris_proto.errors import StartupError
from cypris_proto.sampling import Sampling
from cypris_workers.formats import quantized
from tests.support import packers
from tests.support.loaded import load, matrices, open_loader, same_weights, weights_of
from tests.support.local_engine import LocalEngine, RanksEngine
from tests.support.models import VOCAB, edit_json, edit_tensors, reference_logprobs
from tests.support.packers import EVEN, ODD, awq, bitsandbytes, eight_bits, gptq, pack_quantized, write_quantized

FP8, INT8, WHOLE = torch.float8_e4m3fn, torch.int8, (None, None)
EMBEDDING, HEAD, DOWN = "model.embed_tokens.weight", "lm_head.weight", "model.layers.1.mlp.down_proj"
SIZES = Sizes(max_model_len=64, rows=1, step_tokens=16, page_size=16, pages=8)
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True}
ASYMMETRIC = GPTQ | {"sym": False}
GPTQMODEL = ASYMMETRIC | {"meta": {"quantizer": ["gptqmodel:2.2.0"]}}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}
BNB = {"quant_method": "bitsandbytes"}


def scheme(targets=("Linear",), kind="int", activations=False, **weights):
    inputs = {"num_bits": 8, "type": kind, "dynamic": True} if activations else None
    return {"targets": targets, "weights": {"type": kind, **weights}, "input_activations": inputs}


def compressed(*schemes, **settings):
    groups = {f"group_{index}": each for index, each in enumerate(schemes)}
    return {"quant_method": "compressed-tensors", "config_groups": groups, **settings}


CASES = {
    "gptq": (packers.with_zero_bias(gptq()), GPTQ),
    **{f"gptq, {bits} bits": (gptq(bits, symmetric=False), ASYMMETRIC) for bits in (2, 3, 4, 8)},
    "gptq, 8 bits per channel": (gptq(8, -1), GPTQ | {"group_size": -1, "desc_act": True}),
    "gptq, v2": (gptq(3, 64, False, zeros="v2"), ASYMMETRIC | {"checkpoint_format": "gptq_v2"}),
    "gptq, v2 under a v1 label": (gptq(zeros="v2"), GPTQ),
    "gptq, zeros that borrow": (gptq(2, symmetric=False, zeros="v1 by word"), GPTQMODEL),
    "gptq, 3 bits by GPTQModel": (gptq(3, symmetric=False), GPTQMODEL),
    "gptq, 3 bits by old GPTQModel": (gptq(3, zeros="v1 by word"), GPTQMODEL | {"sym": True}),
    "gptq, 16-bit words": (gptq(symmetric=False, word="<i2"), ASYMMETRIC),
    "gptq, act-order": (gptq(4, 128, order="shared"), GPTQ | {"desc_act": True}),
    "gptq, an order for each part": (gptq(symmetric=False, order="own"), ASYMMETRIC | {"desc_act": True}),
    "gptq, uneven groups": (gptq(4, 64, False, order="uneven"), ASYMMETRIC),
    "gptq, groups of 24": (gptq(4, 24, index=False), GPTQ | {"group_size": 24}),
    "gptq, odd sizes": (gptq(3, 16, False), ASYMMETRIC, ODD),
    "gptq, head and no config": (gptq(4, 64, index=False), None, EVEN, ("lm_head",)),
    "gptq, dynamic": (
        {"q_proj": gptq(8, 48, index=False), "k_proj": gptq(), "down_proj": gptq(2, 64), "gate_proj": gptq()},
        GPTQ | {"dynamic": {r"+:.*\.q_proj": {"bits": 8, "group_size": 48}, r"-:.*\.up_proj": {}}},
    ),
    "marlin": (packers.marlin(64), {"quant_method": "gptq", "checkpoint_format": "marlin", "group_size": 64}),
    "marlin, per channel": (packers.marlin(-1), {"quant_method": "gptq", "is_marlin_format": True}),
    "qqq": (packers.qqq(64), {"quant_method": "qqq", "group_size": 64}),
    "qqq, per channel": (packers.qqq(-1), {"quant_method": "qqq", "group_size": -1}),
    "squeezellm": (packers.squeezellm, {"wbits": 4}),
    "awq": (awq(), AWQ, EVEN | {"attention_bias": True, "mlp_bias": True}),
    "awq, symmetric under a gptq label": (awq(64, symmetric=True), GPTQ),
    "w4a16": (pack_quantized(4, 128), compressed(scheme(group_size=128), format="pack-quantized")),
    "w4a16, asymmetric act-order": (
        pack_quantized(symmetric=False, order="shared"),
        compressed(scheme(symmetric=False, actorder="group")),
    ),
    "w4a16, odd sizes": (pack_quantized(4, -1, False), compressed(scheme(symmetric=False)), ODD),
    "w8a16": (pack_quantized(8, 64, False), compressed(scheme(symmetric=False))),
    "w4a16, tied": (pack_quantized(), compressed(), EVEN | {"tie_word_embeddings": True}, ("embed_tokens",)),
    "w8a8": (eight_bits(INT8, static=True), compressed(scheme(activations=True))),
    "w8a8, asymmetric": (eight_bits(INT8, symmetric=False), compressed(scheme(activations=True, symmetric=False))),
    "schemes by layer": (
        {
            "q_proj": eight_bits(FP8),
            "k_proj": eight_bits(FP8),
            "v_proj": pack_quantized(),
            "gate_proj": eight_bits(FP8, (64, 64)),
            "down_proj": eight_bits(INT8, WHOLE),
        },
        compressed(
            scheme(),
            scheme(["re:.*[qk]_proj"], "float", activations=True),
            scheme(["re:.*gate_proj"], "float", activations=True, block_structure=[64, 64]),
            scheme([DOWN], activations=True),
            format="mixed-precision",
            ignore=["lm_head", "re:.*(o|up)_proj"],
        ),
    ),
    "fp8, per tensor": (eight_bits(FP8, WHOLE, static=True), {"quant_method": "fp8", "activation_scheme": "static"}),
    "fp8, blocks": (
        eight_bits(FP8, (128, 128), "weight_scale_inv"),
        {"quant_method": "fp8", "weight_block_size": [128, 128]},
    ),
    "fp8, scales that divide": (
        eight_bits(FP8, scale="weight_scale_inv", divide=True),
        {"quant_method": "fp8", "format": "float8_e4m3fn", "weight_scale_semantics": "inverse"},
    ),
    "fp8, fbgemm": (eight_bits(FP8), {"quant_method": "fbgemm_fp8", "activation_scale_ub": 900.0}),
    "fp8, odd sizes": (eight_bits(FP8), {"quant_method": "fp8"}, ODD),
    "nf4": (bitsandbytes(), BNB),
    "nf4, double, blocks across rows": (bitsandbytes(block=128, nested=True), BNB),
    "nf4, odd sizes": (bitsandbytes(), BNB, ODD),
    "fp4, stored as bfloat16": (bitsandbytes("fp4", nested=True, storage=torch.bfloat16), BNB),
    "bitsandbytes int8": (packers.bitsandbytes_int8, BNB),
}
# At these sizes, their padding is a large part of a row.
PADDED = ("odd sizes", "groups of 24", "uneven groups")


def write(folder, case):
    return write_quantized(folder, *CASES[case])


def packed_in(model):
    return [matrix for matrix in matrices(model) if isinstance(matrix, Packed)]


def assert_logits_match(engine, reference):
    prompt = random.Random(0).choices(range(VOCAB), k=20)
    (result,) = engine.generate([prompt], 3, Sampling(temperature=0, logprobs=VOCAB, prompt_logprobs=VOCAB))
    errors = result.errors_against(reference_logprobs(reference, result.tokens))
    if any(matrix.low.is_cuda and matrix.layout.activation_peak for matrix in packed_in(engine.model)):
        assert errors.square().mean().sqrt() < 0.2  # Activations may be rounded to 8 bits.
    else:
        assert errors.abs().max() < 1e-3


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(quantized, "READ_AT_ONCE", 1)


@pytest.mark.parametrize("case", CASES)
def test_weights_are_those_of_the_file_and_stay_packed(case, tmp_path):
    expected = dict(write(tmp_path, case).named_parameters())
    description, model = load(tmp_path)
    torch.testing.assert_close(weights_of(model), expected, rtol=1e-6, atol=0, check_dtype=False)
    held = sum(part.nbytes for part in [*model.parameters(), *matrices(model)])
    assert held <= description.ranks[0].memory.weights < held + 2**13  # Alignment.
    if not case.endswith(PADDED):
        assert description.ranks[0].memory.weights < 1.15 * (tmp_path / "model.safetensors").stat().st_size


@pytest.mark.parametrize("case", CASES)
def test_logits_match_transformers(case, tmp_path):
    reference = write(tmp_path, case)
    assert_logits_match(LocalEngine(tmp_path, SIZES, graphs=False, dtype="float32"), reference)


@pytest.mark.parametrize("case", CASES)
def test_logits_match_transformers_on_three_ranks(case, tmp_path):
    """Two of them share a KV head, and cuts fall inside groups and words."""
    reference = write(tmp_path, case)
    assert_logits_match(RanksEngine(tmp_path, 3, sizes=SIZES, dtype="float32"), reference)


@pytest.mark.parametrize(
    ("case", "rows", "plain_layout"),
    [
        ("gptq", [256], True),
        ("awq, symmetric under a gptq label", [256], True),
        ("fp8, per tensor", [256], True),
        ("gptq, act-order", [256], True),  # One group holds all of these inputs.
        ("w4a16, asymmetric act-order", [256], False),
        ("gptq, an order for each part", [128, 64, 64], False),
        ("schemes by layer", [192, 64], True),
    ],
)
def test_parts_are_fused_and_zeros_and_orders_kept_only_if_needed(case, rows, plain_layout, tmp_path):
    write(tmp_path, case)
    stack = load(tmp_path)[1].model.layers["0"].self_attn.qkv_proj.stack
    assert [len(matrix) for matrix in stack] == rows
    assert {(matrix.order is None, matrix.shifts is None) for matrix in stack} == {(plain_layout, plain_layout)}


@pytest.mark.parametrize(
    ("case", "peaks"),
    [
        ("w8a8", [math.inf] * 4),
        ("fp8, per tensor", [math.inf] * 4),
        ("fp8, fbgemm", [900] * 4),
        ("schemes by layer", [math.inf, None, None, math.inf]),
        ("w8a8, asymmetric", [None] * 4),
        ("gptq, 8 bits per channel", [None] * 4),
        ("bitsandbytes int8", [None] * 4),
    ],
)
def test_only_schemes_made_for_it_allow_eight_bit_activations(case, peaks, tmp_path):
    write(tmp_path, case)
    assert [matrix.layout.activation_peak for matrix in packed_in(load(tmp_path)[1].model.layers["1"])] == peaks


@pytest.mark.parametrize(
    ("options", "error"),
    [({"quantization": "fp8"}, 0.03), ({"quantization": "bitsandbytes"}, 0.1), ({"load_format": "bitsandbytes"}, 0.1)],
)
def test_plain_weights_are_quantized_while_loading(options, error, tmp_path):
    reference = write_quantized(tmp_path, {}, None)
    edit_tensors(
        tmp_path, {f"{DOWN}.weight": reference.get_parameter(f"{DOWN}.weight").index_fill_(0, torch.tensor(3), 0)}
    )
    engine = LocalEngine(tmp_path, SIZES, graphs=False, dtype="float32", **options)
    ours = weights_of(engine.model)
    for name, original in reference.named_parameters():
        low, high = (error / 2, error) if "_proj" in name else (0, 0)
        assert low <= (ours[name] - original).norm() / original.norm() <= high
    reference.load_state_dict(ours)
    assert_logits_match(engine, reference)


@pytest.mark.parametrize(("file", "case"), [("quantize_config.json", "gptq, v2"), ("quant_config.json", "awq")])
def test_settings_may_be_in_a_side_file(file, case, tmp_path):
    write(tmp_path, case)
    expected = weights_of(load(tmp_path)[1])
    edit_json(tmp_path / "config.json", quantization_config=...)
    (tmp_path / file).write_text(json.dumps({k: v for k, v in CASES[case][1].items() if k != "quant_method"}))
    assert same_weights(weights_of(load(tmp_path)[1]), expected)


def test_sixteen_bit_tensors_are_not_widened_for_a_config_that_says_float32(tmp_path):
    write(tmp_path, "gptq")
    edit_json(tmp_path / "config.json", dtype="float32")
    assert load(tmp_path)[0].dtype == "float16"


def test_a_quantized_head_is_not_tied_to_a_plain_embedding(tmp_path):
    reference = write(tmp_path, "gptq, head and no config")
    edit_json(tmp_path / "config.json", tie_word_embeddings=True)
    ours = weights_of(load(tmp_path)[1])
    assert all(torch.equal(ours[name].float(), reference.get_parameter(name)) for name in (HEAD, EMBEDDING))


@pytest.mark.parametrize(
    ("case", "hint", "line"),
    [
        ("gptq", "none", r"INFO.* Weights: 189\.0 KiB of GPTQ 4-bit, 161\.2 KiB of float16\."),
        ("gptq", "marlin", "marlin is a hint, and the tensors decide. They differ: they are GPTQ 4-bit"),
        ("gptq", "gptq_marlin", "They agree"),
        ("gptq", "fp8", "They differ: they are GPTQ 4-bit"),
        ("awq", "awq_marlin", "They agree"),
        ("awq", "gguf", "They differ"),
        ("awq, symmetric under a gptq label", "none", "The config says gptq, but the tensors decide: they are AWQ"),
        (None, "awq", "WARNING.* Ignoring --quantization awq: the weights are not quantized"),
    ],
)
def test_the_log_says_what_became_of_a_hint(case, hint, line, tmp_path, caplog):
    write_quantized(tmp_path, *CASES.get(case, ({}, None)))
    with caplog.at_level(logging.INFO):
        load(tmp_path, quantization=hint)
    assert re.search(line, caplog.text)


@pytest.mark.parametrize("files", [("model", "model"), ("model", "autogptq_model"), ("gptq-4bit", "autogptq_model")])
def test_gptq_beside_its_marlin_copy(files, tmp_path):
    write_quantized(tmp_path, packers.marlin(32), None)
    copy = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    write(tmp_path, "gptq")
    expected = weights_of(load(tmp_path)[1])
    original = (tmp_path / "model.safetensors").rename(tmp_path / f"{files[0]}.safetensors")
    if files[0] == files[1]:
        copy |= {name: tensor.clone() for name, tensor in load_file(original).items()}
    save_file(copy, tmp_path / f"{files[1]}.safetensors")
    assert same_weights(weights_of(load(tmp_path, quantization="marlin")[1]), expected)


def test_scales_for_an_eight_bit_cache_are_passed_over(tmp_path):
    write(tmp_path, "fp8, per tensor")
    expected = weights_of(load(tmp_path)[1])
    names = ("k_scale", "v_proj.v_scale", "kv_scale", "k_proj.output_scale")
    edit_tensors(tmp_path, {f"model.layers.0.self_attn.{name}": torch.tensor(0.5) for name in names})
    assert same_weights(weights_of(load(tmp_path)[1]), expected)


@pytest.mark.parametrize(
    "case",
    [
        "gptq, an order for each part",
        "awq",
        "marlin",
        "qqq",
        "squeezellm",
        "w4a16, asymmetric act-order",
        "w8a8, asymmetric",
        "fp8, blocks",
        "nf4, double, blocks across rows",
        "bitsandbytes int8",
    ],
)
def test_each_tensor_of_a_layer_is_named_if_missing_or_misshapen(case, tmp_path):
    write(tmp_path, case)
    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    for name in (name for name in tensors if name.startswith(DOWN) and not name.endswith(("_shape", "_format"))):
        wrong = [None] if "quant_state" in name else [None, tensors[name][..., :-1].contiguous()[:-1]]
        for replacement in wrong:
            edit_tensors(tmp_path, tensors | {name: replacement})
            with pytest.raises(StartupError, match=rf"model\.safetensors lacks {name}$|{name} in model\.safetensors"):
                open_loader(tmp_path)


@pytest.mark.parametrize(
    ("case", "suffix", "tensor", "cause"),
    [
        ("gptq", "bias", torch.eye(128)[5], r"does not account for: {} \(model.safetensors\)"),
        ("gptq", "s", torch.ones(3), "does not account for: {}"),
        ("gptq", "weight", torch.ones(3), "{} in model.safetensors is a stray"),
        ("gptq", "g_idx", torch.arange(320).int() // 16, "{} in model.safetensors names group 10"),
        ("gptq", "g_idx", torch.full((320,), -1), "{} in model.safetensors names group -1"),
        ("gptq", "qweight", torch.ones(40, 128), "{} in model.safetensors is float32, not int32"),
        ("gptq", "qweight", torch.ones(50, 128).int(), "{} in .* needs codes of 2, 3, 4 or 8 bits"),
        ("w4a16", "weight_shape", torch.tensor([128, 318]), r"{} in model.safetensors is \[128, 318\]"),
        ("w8a8", "weight_scale", torch.ones(64, 1), r"{} in model.safetensors has shape \[64, 1\]"),
        ("fp8, fbgemm", "weight", torch.ones(128, 320).to(torch.float8_e5m2), "{} in .* is float8_e5m2"),
        ("nf4", "weight.quant_state.bitsandbytes__nf4", torch.ones(9, dtype=torch.uint8), "{} in .* is damaged"),
        ("bitsandbytes int8", "weight_format", torch.tensor(2, dtype=torch.uint8), "{} in .* only row order"),
        ("squeezellm", "vals", torch.ones(9), "{} in .* sparse outliers"),
    ],
)
def test_wrong_tensors_are_named(case, suffix, tensor, cause, tmp_path):
    write(tmp_path, case)
    edit_tensors(tmp_path, {f"{DOWN}.{suffix}": tensor})
    with pytest.raises(StartupError, match=cause.format(f"{DOWN}.{suffix}")):
        open_loader(tmp_path)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"quant_method": "aqlm"}, "method aqlm is not supported"),
        (AWQ | {"version": "gemv"}, "packed as gemv"),
        (GPTQ | {"checkpoint_format": "bitblas"}, "packed as bitblas"),
        (GPTQ | {"dynamic": {"+:(": {}}}, "dynamic rule"),
        (compressed(format="nvfp4-pack-quantized"), "nvfp4-pack-quantized is not supported"),
        (compressed(scheme() | {"format": "mxfp4-pack-quantized"}), "mxfp4-pack-quantized is not supported"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask is not supported"),
        (compressed(transform_config={"config_groups": {"R1": {}}}), "transform_config: R1"),
        ("gptq", "not a JSON object"),
        (GPTQ | {"rotation": "hadamard"}, "hadamard rotation"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(settings, cause, tmp_path):
    write_quantized(tmp_path, gptq(), settings)
    with pytest.raises(StartupError, match=cause):
        open_loader(tmp_path)


@pytest.mark.parametrize(
    ("config", "options"),
    [
        ({"quantization_config": GPTQ}, {}),
        ({"compression_config": {"config_groups": {"group_0": {"weights": {"num_bits": 4}}}}}, {}),
        ({}, {"quantization": "fp8"}),
    ],
)
def test_dummy_weights_are_never_taken_for_quantized_ones(config, options, tmp_path):
    write_quantized(tmp_path, {}, None)
    edit_json(tmp_path / "config.json", **config)
    with pytest.raises(StartupError, match="dummy draws only unquantized"):
        load(tmp_path, load_format="dummy", **options)
