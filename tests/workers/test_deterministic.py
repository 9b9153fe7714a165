"""With --deterministic, a request's tokens and scores are the same bits in any step, on whatever device there is."""

import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from cypris_kernels import invariance
from tests.support.adapters import write_lora, write_lora_with_tokens, write_soft_prompt
from tests.support.circumstances import LONG, SHORT, SIZES, Circumstances, Subject
from tests.support.families import CASES as FAMILIES
from tests.support.local_engine import LocalEngine
from tests.support.models import VOCAB, edit_json, write_tiny_model
from tests.support.packers import awq, eight_bits, gptq

ON_CARD = torch.cuda.is_available()
# A card splits only wide products' sums. Most cases share these sizes, and so their compiled kernels.
HIDDEN, WIDTH, HEAD = (1024, 2048, 128) if ON_CARD else (96, 160, 32)
SHAPE = {"hidden_size": HIDDEN, "intermediate_size": WIDTH, "max_position_embeddings": SIZES.max_model_len}
HEADS = {"head_dim": HEAD}
EXPERTS = {"moe_intermediate_size": WIDTH // 4}
ODD_VOCABULARY = {"vocab_size": 5003 if ON_CARD else VOCAB + 3}  # Its lines of logits start at every alignment.
LATENT = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128} if ON_CARD else {}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True}
PACKED = {
    "gptq": (gptq(), GPTQ),
    "gptq, act-order": (gptq(order="shared"), GPTQ | {"desc_act": True}),
    "awq": (awq(), {"quant_method": "awq", "group_size": 32}),
    "fp8": (eight_bits(torch.float8_e4m3fn), {"quant_method": "fp8"}),
}
BF16, FP16, FP32 = ({"dtype": name} for name in ("bfloat16", "float16", "float32"))

# The family, its config's changes, the format of its projections, and the engine's options.
CASES = {
    "dense": ("llama 3", HEADS | ODD_VOCABULARY, None, BF16),
    "dense, float32": ("llama, tied, with biases", HEADS | ODD_VOCABULARY, None, FP32),
    "windows and caps": ("gemma 2", HEADS | ODD_VOCABULARY | {"sliding_window": 75}, None, FP16),
    "fp8 cache": ("llama 3", HEADS | ODD_VOCABULARY, None, BF16 | {"kv_cache_dtype": "fp8"}),
    "gptq": ("llama 3", HEADS, "gptq", FP16),
    "fp8 weights": ("llama 3", HEADS, "fp8", BF16),
    "experts": ("qwen2-moe", HEADS | EXPERTS, None, BF16),
    "packed experts": ("mixtral", HEADS, "awq", FP16),
    "clamped experts and sinks": ("gpt-oss", {"head_dim": 64 if ON_CARD else 16}, None, BF16),
    "latent": ("deepseek v3", EXPERTS | LATENT | {"num_hidden_layers": 2}, None, BF16),
    "recurrent": ("jamba", {"num_attention_heads": HIDDEN // HEAD, "num_key_value_heads": 1}, None, BF16),
}


@pytest.fixture(autouse=True)
def _leave_the_mode():
    yield
    invariance.require(False)


def write(folder, family, changes=HEADS, packed=None):
    """Weights have the sizes of a trained model's. With larger ones, attention would sum only a position or two."""
    model_type, settings = FAMILIES[family]
    model = write_tiny_model(folder, model_type, **settings | SHAPE | changes)
    for parameter in model.parameters():
        parameter *= 5 * HIDDEN**-0.5 if parameter.dim() > 1 else 1
    model.save_pretrained(folder)
    if packed:
        (packer, config), tensors = PACKED[packed], load_file(path := folder / "model.safetensors")
        for name in [name for name in tensors if re.search(r"(_proj|\.w\d)\.weight$", name)]:
            parts, _ = packer(*tensors.pop(name).shape)
            tensors |= {name.replace(".weight", f".{suffix}"): part for suffix, part in parts.items()}
        save_file({name: tensor.clone().contiguous() for name, tensor in tensors.items()}, path)
        edit_json(folder / "config.json", quantization_config=config)
    return folder


def start(folder, **options):
    return LocalEngine(folder, SIZES, **{"deterministic": True} | options)


@pytest.mark.parametrize("case", CASES)
def test_no_circumstance_changes_a_bit(case, tmp_path):
    family, changes, packed, options = CASES[case]
    assert Circumstances(start(write(tmp_path, family, changes, packed), **options)).differences() == {}


def test_without_the_flag_they_do(tmp_path):
    family, changes, _, options = CASES["dense"]
    assert Circumstances(start(write(tmp_path, family, changes), **options, deterministic=False)).differences()


def test_adapters_and_the_base_model_beside_one_another(tmp_path):
    base = write(tmp_path / "base", "llama 3")
    write_lora(tmp_path / "plain", base, r=16)
    write_lora_with_tokens(tmp_path / "tokens", base, target_modules=["embed_tokens", "lm_head", "up_proj", "v_proj"])
    write_soft_prompt(tmp_path / "soft", base)
    engine = start(base, **BF16, enable_lora=True, enable_prompt_adapter=True)
    plain, tokens = engine.load_adapter(tmp_path / "plain"), engine.load_adapter(tmp_path / "tokens")
    soft = engine.load_adapter(tmp_path / "soft", "soft prompt")
    subjects = [Subject(LONG, plain), Subject(SHORT), Subject(SHORT, tokens), Subject(SHORT, soft)]
    assert Circumstances(engine, subjects, (None, plain, tokens, soft)).differences() == {}


@pytest.mark.parametrize("drafter", ["ngram", "itself"])
def test_drafts_change_no_bit(drafter, tmp_path):
    """Nearly all of the first one's are rejected, and of the other's accepted."""
    family, changes, _, options = CASES["dense"]
    plain = Circumstances(start(write(tmp_path, family, changes), **options)).alone()
    model = {"speculative_model": "[ngram]" if drafter == "ngram" else str(tmp_path)}
    engine = start(tmp_path, **options, **model, fixed_draft_length=True, num_speculative_tokens=3)
    assert Circumstances(engine).differences(plain, ["in_small_chunks", "preempted", "in_a_crowd"]) == {}
    assert engine.drafting.tally.drafted
