"""Experts in each format against transformers on the weights that they stand for, on whatever device there is."""

import json
import logging
import os
import random
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from cypris_kernels.packed.layout import Packed
from cypris_proto.config import ParallelConfig
from cypris_proto.description import Sizes
from cypris_proto.errors import StartupError
from cypris_proto.sampling import Sampling
from cypris_workers.checkpoint import stored
from cypris_workers.formats import quantized
from cypris_workers.parallel.peers import Peers
from cypris_workers.random_checkpoint import GGUF_FORMATS, SHAPES, write_checkpoint
from tests.support import packers
from tests.support.families import CASES as FAMILIES
from tests.support.forecast import outline
from tests.support.loaded import describe, load, matrices, offload_on_a_cpu, open_loader, same_weights, weights_of
from tests.support.local_engine import LocalEngine, RanksEngine
from tests.support.models import VOCAB, edit_json, edit_tensors, reference_logprobs, write_tiny_model
from tests.support.packers import awq, bitsandbytes, eight_bits, gptq, pack_quantized
from tests.support.server import Server

FP8 = torch.float8_e4m3fn
SIZES = Sizes(max_model_len=64, rows=1, step_tokens=32, page_size=16, pages=16)
WIDTH = 160  # Three ranks cut it inside groups.
PROMPT = random.Random(0).choices(range(VOCAB), k=20)
EXPERTS = r"experts\.\d"
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True}
BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 32]}
MXFP4 = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
W4A16 = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {"all": {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 32}}},
    "ignore": ["lm_head", "re:.*self_attn", "re:.*gate$"],
}

# A family, the packers by patterns of layers' names, and the config's word.
REGULAR = {
    "plain": ("qwen2-moe", {}, None),
    "gptq": ("qwen2-moe", {"_proj": packers.with_zero_bias(gptq())}, GPTQ),
    "gptq, act-order": (
        "mixtral",
        {EXPERTS: gptq(order="shared")},
        GPTQ | {"desc_act": True, "dynamic": {"-:.*attn": {}}},
    ),
    "awq": ("mixtral", {rf"_proj|{EXPERTS}": awq()}, {"quant_method": "awq", "group_size": 32}),
    "w4a16, with a router": ("qwen3-moe", {r"mlp\.": pack_quantized()}, W4A16 | {"ignore": ["lm_head", "re:.*attn"]}),
    "w4a16, but for one": (
        "qwen3-moe",
        {r"0\.mlp\.experts\.2\.up": None, r"mlp\..*_proj": pack_quantized()},
        W4A16 | {"ignore": [*W4A16["ignore"], "model.layers.0.mlp.experts.2.up_proj"]},
    ),
    "fp8, blocks": ("qwen3-moe", {"_proj": eight_bits(FP8, (128, 32), "weight_scale_inv")}, BLOCKS),
    "nf4": ("qwen2-moe", {"_proj|gate$": bitsandbytes()}, {"quant_method": "bitsandbytes"}),
}
IRREGULAR = {
    "fp8, per tensor and per channel": (
        "mixtral",
        {r"experts\.1": eight_bits(FP8), EXPERTS: eight_bits(FP8, (None, None), static=True)},
        {"quant_method": "fp8"},
    ),
    "an order for each matrix": ("qwen2-moe", {"_proj|gate$": gptq(4, 32, False, "own")}, GPTQ | {"sym": False}),
    "symmetric and in order by chance": (
        "qwen3-moe",
        {r"experts\.0": gptq(), r"experts\.3": gptq(4, 64, False, "uneven"), EXPERTS: gptq(4, 32, False, "own")},
        GPTQ | {"sym": False},
    ),
    "groups and scales of their own": (
        "mixtral",
        {r"experts\.0": gptq(4, -1), r"experts\.1": pack_quantized(4, 64), EXPERTS: gptq(4, 48, False)},
        None,
    ),
    "only the gates": ("mixtral", {"w1": gptq(8)}, None),
}
CASES = REGULAR | IRREGULAR


def write_family(folder, family):
    """Returns its tensors."""
    model_type, settings = FAMILIES[family]
    widths = {"intermediate_size": WIDTH} | ({"moe_intermediate_size": WIDTH} if "qwen" in family else {})
    write_tiny_model(folder, model_type, **settings | widths)
    return load_file(folder / "model.safetensors")


def rewrite(folder, plain, packed, settings):
    """Returns the transformers model of the plain tensors, and leaves the packed ones in the folder."""
    save_file({name: tensor.contiguous() for name, tensor in plain.items()}, folder / "model.safetensors")
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    (folder / "model.safetensors").unlink()  # The model may still map it.
    save_file({name: tensor.contiguous() for name, tensor in packed.items()}, folder / "model.safetensors")
    edit_json(folder / "config.json", quantization_config=settings or ...)
    return reference


def write(folder, family, by_pattern, settings):
    plain, packed = write_family(folder, family), {}
    for name, tensor in plain.items():
        layer = name.removesuffix(".weight")
        packer = next((each for pattern, each in by_pattern.items() if re.search(pattern, layer)), None)
        if packer and tensor.dim() == 2:
            parts, plain[name] = packer(*tensor.shape)
            packed = {f"{layer}.{suffix}": part for suffix, part in parts.items()} | packed
        else:
            packed[name] = tensor
    return rewrite(folder, plain, packed, settings)


def write_mxfp4(folder):
    plain = write_family(folder, "gpt-oss")
    packed = dict(plain)
    for name in [name for name in plain if name.endswith("_proj")]:
        count, inputs, rows = packed.pop(name).shape
        blocks = packed[f"{name}_blocks"] = torch.randint(256, (count, rows, inputs // 32, 16), dtype=torch.uint8)
        scales = packed[f"{name}_scales"] = torch.randint(120, 124, blocks.shape[:3], dtype=torch.uint8)
        plain[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).cpu()
    return rewrite(folder, plain, packed, MXFP4)


def assert_logits_match(engine, reference):
    (result,) = engine.generate([PROMPT], 3, Sampling(temperature=0, logprobs=VOCAB, prompt_logprobs=VOCAB))
    errors = result.errors_against(reference_logprobs(reference, result.tokens))
    packed = [matrix for matrix in matrices(engine.model) if isinstance(matrix, Packed)]
    if any(matrix.low.is_cuda and matrix.layout.activation_peak for matrix in packed):
        assert errors.abs().median() < 0.2  # Dense layers may round activations to 8 bits, which can change a route.
    else:
        assert errors.abs().max() < 1e-3


def assert_matches_whole_and_split(folder, reference, **options):
    """Returns the whole model."""
    assert_logits_match(whole := LocalEngine(folder, SIZES, graphs=False, dtype="float32", **options), reference)
    assert_logits_match(RanksEngine(folder, 3, sizes=SIZES, dtype="float32", **options), reference)
    return whole.model


def kinds_of(model, layer=0):
    """Of the gate and up matrices, which may be one, and the down matrix."""
    return [type(matrix) for matrix in matrices(model.model.layers[str(layer)].mlp.experts)]


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(quantized, "READ_AT_ONCE", 1)


@pytest.mark.parametrize("case", CASES)
def test_logits_match_transformers(case, tmp_path, caplog):
    model = assert_matches_whole_and_split(tmp_path, write(tmp_path, *CASES[case]))
    expected = {
        "plain": [torch.Tensor] * 2,
        "w4a16, but for one": [Packed, torch.Tensor, Packed],
        "only the gates": [Packed, torch.Tensor, torch.Tensor],
        "an order for each matrix": [Packed] * 3,
        "symmetric and in order by chance": [Packed] * 3,
    }
    assert kinds_of(model) == expected.get(case, [Packed] * 2)
    warnings = [record.message for record in caplog.records if record.levelno == logging.WARNING]
    assert any("0.mlp.experts.up_proj.weight differ" in line for line in warnings) == (case == "w4a16, but for one")


@pytest.mark.parametrize("case", REGULAR)
def test_the_config_tells_what_the_files_would(case, tmp_path):
    write(tmp_path, *REGULAR[case])
    edit_json(tmp_path / "config.json", dtype="bfloat16")
    for width in (1, 2):
        assert outline(tmp_path / "config.json", width).model == outline(tmp_path, width).model
    description, model = load(tmp_path)
    held = sum(part.nbytes for part in [*model.parameters(), *matrices(model)])
    assert held <= description.ranks[0].memory.weights < held + 2**14  # Alignment.


@pytest.mark.parametrize("family", ["command-r+", "persimmon", "mixtral"])
def test_a_config_is_taken_to_quantize_projections_whatever_their_names(family, tmp_path):
    write_family(tmp_path, family)
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "fp8"})
    made = outline(tmp_path, dtype="bfloat16", quantization="fp8").model
    assert outline(tmp_path / "config.json", dtype="bfloat16").model == made


@pytest.mark.parametrize("width", [4, 8])
def test_narrow_experts_are_shared_evenly(width, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SHAPES["qwen3-moe"] | {"num_hidden_layers": 8}))
    sizes = [rank.memory.weights for rank in outline(tmp_path / "config.json", width).model.ranks]
    assert max(sizes) < 1.01 * min(sizes)


def test_mxfp4_matches_what_transformers_unpacks(tmp_path):
    model = assert_matches_whole_and_split(tmp_path, write_mxfp4(tmp_path))
    assert kinds_of(model) == [Packed] * 2
    assert outline(tmp_path / "config.json", dtype="bfloat16").model == outline(tmp_path, dtype="bfloat16").model


@pytest.mark.parametrize("family", ["mixtral", "qwen2-moe"])
def test_experts_that_transformers_5_stacked(family, tmp_path):
    write_family(tmp_path, family)
    expected = weights_of(load(tmp_path)[1])
    stacked = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).state_dict()
    assert stacked["model.layers.0.mlp.experts.gate_up_proj"].dim() == 3
    rewrite(tmp_path, stacked, stacked, None)
    assert same_weights(weights_of(load(tmp_path)[1]), expected)


@pytest.mark.parametrize("divides", [False, True])
def test_stacks_of_fp8_blocks(divides, tmp_path):
    settings = BLOCKS | ({"weight_scale_semantics": "inverse"} if divides else {})
    write_family(tmp_path, "qwen3-moe")
    plain = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).state_dict()
    packed = dict(plain)
    for name in [name for name in plain if name.endswith("_proj")]:
        parts, weights = zip(*(eight_bits(FP8, (128, 32))(*each.shape) for each in plain[name]), strict=True)
        packed[name] = torch.stack([each["weight"] for each in parts])
        scales = torch.stack([each["weight_scale"] for each in parts])
        packed[f"{name}_scale_inv"] = 1 / scales.float() if divides else scales
        plain[name] = torch.stack(weights)
    reference = rewrite(tmp_path, plain, packed, settings)
    assert kinds_of(assert_matches_whole_and_split(tmp_path, reference)) == [Packed] * 2


@pytest.mark.parametrize(("method", "error"), [("fp8", 0.03), ("bitsandbytes", 0.1)])
@pytest.mark.parametrize("family", ["qwen2-moe", "gpt-oss"])
def test_experts_are_quantized_while_loading_and_routers_are_not(family, method, error, tmp_path):
    write_family(tmp_path, family)
    plain, ours = (weights_of(load(tmp_path, dtype="float32", quantization=each)[1]) for each in ("none", method))
    for name, original in plain.items():
        low, high = (error / 2, error) if name.endswith("_proj.weight") else (0, 0)
        assert low <= (ours[name] - original).norm() / original.norm() <= high


@pytest.mark.parametrize("share", [0.3, 1])
def test_offloaded_experts_give_the_same_logits(share, tmp_path, monkeypatch):
    reference = write(tmp_path, *CASES["an order for each matrix"])
    offload_on_a_cpu(monkeypatch)
    whole = describe(open_loader(tmp_path, dtype="float32")).ranks[0].memory.weights
    engine = LocalEngine(tmp_path, SIZES, dtype="float32", cpu_offload_gb=share * whole / 2**30)
    assert any(bank.home for bank in engine.model.model.layers["0"].mlp.experts.children())
    assert_logits_match(engine, reference)


def test_an_absurd_count_of_experts_is_refused_at_once(tmp_path):
    write_family(tmp_path, "mixtral")
    edit_json(tmp_path / "config.json", num_local_experts=2**28)
    with pytest.raises(StartupError, match="268435456 experts in a layer"):
        open_loader(tmp_path)


def test_drawn_experts_differ_between_ranks_and_routers_do_not(tmp_path):
    write_family(tmp_path, "gpt-oss")
    (tmp_path / "model.safetensors").unlink()
    engine = RanksEngine(tmp_path, 2, sizes=SIZES, dtype="float32", load_format="dummy")
    first, second = (weights_of(runner.network.model) for runner in engine.runners)
    router, down = "model.layers.0.mlp.gate.weight", "model.layers.0.mlp.experts.down_proj.weight"
    assert torch.equal(first[router], second[router]) and first[down][0, 0, 0] != second[down][0, 0, 0]
    assert first[down].std((1, 2)).tolist() == pytest.approx([0.02] * 5, rel=0.1)


def test_a_rank_that_reads_part_of_each_matrix_leaves_no_file_open(tmp_path, monkeypatch):
    write(tmp_path, *CASES["gptq"])
    monkeypatch.setattr(stored, "MAPPED_FROM", 0)
    monkeypatch.setattr(quantized, "ROW_GRAIN", 32)
    monkeypatch.setattr("cypris_workers.formats.cutting.ROW_GRAIN", 32)
    loader = open_loader(tmp_path, Peers(ParallelConfig(tensor_parallel_size=2), 0))
    loader.allocate()
    loader.fill()
    files = [os.path.realpath(f"/proc/self/fd/{number}") for number in os.listdir("/proc/self/fd")]
    assert str((tmp_path / "model.safetensors").resolve()) not in files


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"hidden_act": "gelu"}, "hidden_act of config.json is gelu, and experts support only silu"),
        ({"num_experts_per_tok": 5}, "num_experts_per_tok 5, with 4 experts"),
        ({"num_local_experts": 5}, r"lacks .*experts\.4\.w1\.weight"),
        ({"num_local_experts": 3}, r"does not account for: .*experts\.3\.w1\.weight"),
        ({"intermediate_size": 128}, r"experts\.0\.w1\.weight in model.safetensors has shape \[160, 64\]"),
    ],
)
def test_configs_that_do_not_fit(changes, cause, tmp_path):
    write_family(tmp_path, "mixtral")
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(StartupError, match=cause):
        open_loader(tmp_path)


@pytest.mark.parametrize(
    ("tensor", "cause"),
    [(None, "lacks .*down_proj_scales"), (torch.ones(5, 64, 4, dtype=torch.uint8), r"needs \[5, 64, 5\]")],
)
def test_broken_mxfp4_scales(tensor, cause, tmp_path):
    write_mxfp4(tmp_path)
    edit_tensors(tmp_path, {"model.layers.1.mlp.experts.down_proj_scales": tensor})
    with pytest.raises(StartupError, match=cause):
        open_loader(tmp_path)


@pytest.mark.parametrize("key", ["down_proj_scale_inv", "down_proj_scale", "down_projs.0.qweight"])
def test_gpt_oss_with_experts_in_another_format_is_refused(key, tmp_path):
    stack = write_family(tmp_path, "gpt-oss")[name := "model.layers.1.mlp.experts.down_proj"]
    codes = None if "qweight" in key else stack.to(FP8)
    edit_tensors(tmp_path, {name: codes, name.replace("down_proj", key): torch.ones(len(stack), 1, 1)})
    with pytest.raises(StartupError, match=f"{key}, but gpt-oss's experts load only as MXFP4 or unquantized"):
        open_loader(tmp_path)


@pytest.mark.parametrize("weight_format", ["bf16", "gptq", "awq", "w4a16", "fp8", "q8_0", "q4_k_m"])
def test_the_benchmarks_checkpoint_loads(weight_format, tmp_path, monkeypatch):
    small = {"num_hidden_layers": 1, "hidden_size": 256, "moe_intermediate_size": 256, "num_experts": 8}
    small |= {"num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": VOCAB}
    monkeypatch.setitem(SHAPES, "small", SHAPES["qwen3-moe"] | small)
    write_checkpoint("small", tmp_path, weight_format)
    description, model = load(tmp_path)
    assert kinds_of(model) == [torch.Tensor if weight_format == "bf16" else Packed] * 2
    spreads = weights_of(model)["model.layers.0.mlp.experts.up_proj.weight"].std((1, 2))
    assert spreads.tolist() == pytest.approx([0.02] * 8, rel=0.15)
    planned = outline(tmp_path / ("model.gguf" if weight_format in GGUF_FORMATS else "config.json"))
    assert planned.model.ranks[0].memory.weights == description.ranks[0].memory.weights


@pytest.mark.slow
def test_the_server_serves_mxfp4_on_two_ranks(tmp_path):
    reference = write_mxfp4(tmp_path)
    with Server("run", tmp_path, "--dtype", "float32", "-tp", "2", "--max-model-len", "64") as server:
        reply = server.complete(PROMPT * 2, max_tokens=1, echo=True, logprobs=0)
    theirs = reference_logprobs(reference, PROMPT * 2).gather(1, torch.tensor(PROMPT * 2)[1:, None])[:, 0]
    assert reply.choices[0].logprobs.token_logprobs[1:-1] == pytest.approx(theirs.tolist(), abs=1e-3)
