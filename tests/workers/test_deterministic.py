"""With --deterministic, a request's tokens and scores are the same bits in any step, on whatever device there is."""

import re

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from cypris_kernels import cpu, invariance
from cypris_proto.errors import StartupError
from cypris_proto.sampling import Sampling
from tests.support.adapters import write_lora, write_lora_with_tokens, write_soft_prompt
from tests.support.circumstances import LONG, SHORT, SIZES, Circumstances, Subject, first_difference
from tests.support.families import CASES as FAMILIES
from tests.support.forecast import outline
from tests.support.loaded import open_loader
from tests.support.local_engine import LocalEngine, RanksEngine
from tests.support.models import VOCAB, edit_json, edit_tensors, write_tiny_model
from tests.support.packers import awq, eight_bits, gptq
from tests.support.poolers import write_pooler
from tests.support.vision_rig import GREEDY, VisionRig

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
    "awq": (awq(), {"quant_method": "awq", "group_size": 32}),
    "fp8": (eight_bits(torch.float8_e4m3fn), {"quant_method": "fp8"}),
}
BF16, FP16, FP32 = ({"dtype": name} for name in ("bfloat16", "float16", "float32"))
# Where a CPU runs torch's functions, 16 bits would round nearly all of their differences away.
TELLING = BF16 if ON_CARD else FP32
SLOW_ON_A_CPU = () if ON_CARD else pytest.mark.slow

# The family, its config's changes, the format of its projections, and the engine's options.
CASES = {
    "dense": ("llama 3", HEADS | ODD_VOCABULARY, None, BF16),
    "dense, float32": ("llama, tied, with biases", HEADS | ODD_VOCABULARY, None, FP32),
    "windows and caps": ("gemma 2", HEADS | ODD_VOCABULARY | {"sliding_window": 75}, None, FP16),
    "fp8 cache": ("llama 3", HEADS | ODD_VOCABULARY, None, BF16 | {"kv_cache_dtype": "fp8"}),
    "gptq": ("llama 3", HEADS, "gptq", FP16),
    "fp8 weights": ("llama 3", HEADS, "fp8", BF16),
    "experts": ("qwen2-moe", HEADS | EXPERTS, None, TELLING),
    "packed experts": ("mixtral", HEADS, "awq", FP16),
    "clamped experts and sinks": ("gpt-oss", {"head_dim": 64 if ON_CARD else 16}, None, TELLING),
    "latent": ("deepseek v3", EXPERTS | LATENT | {"num_hidden_layers": 2}, None, TELLING),
    "recurrent": ("jamba", {"num_attention_heads": HIDDEN // HEAD, "num_key_value_heads": 1}, None, TELLING),
}
SLOW = ("fp8 weights", "packed experts", "clamped experts and sinks")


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


@pytest.mark.parametrize("case", [pytest.param(case, marks=SLOW_ON_A_CPU if case in SLOW else ()) for case in CASES])
def test_no_circumstance_changes_a_bit(case, tmp_path):
    family, changes, packed, options = CASES[case]
    assert Circumstances(start(write(tmp_path, family, changes, packed), **options)).differences() == {}


def test_without_the_flag_they_do(tmp_path):
    family, changes, _, options = CASES["dense"]
    assert Circumstances(start(write(tmp_path, family, changes), **options, deterministic=False)).differences()


def test_pages_from_the_swap_space_change_no_bit(tmp_path):
    """The second prompt pushes nearly all pages of the first off the device."""
    family, changes, _, options = CASES["dense"]
    sizes = replace(SIZES, pages=41, host_pages=80)
    engine = LocalEngine(write(tmp_path, family, changes), sizes, deterministic=True, **options)
    spec = replace(LONG, sampling=replace(LONG.sampling, prompt_logprobs=None))
    first, _, again = (engine.serve([own])[0] for own in (spec, replace(spec, tokens=spec.tokens[::-1]), spec))
    assert again.cached_tokens == 528 and first_difference(again, first) is None


def test_adapters_and_the_base_model_beside_one_another(tmp_path):
    base = write(tmp_path / "base", "llama 3")
    write_lora(tmp_path / "plain", base, r=16)
    write_lora_with_tokens(tmp_path / "tokens", base, target_modules=["embed_tokens", "lm_head", "up_proj", "v_proj"])
    write_soft_prompt(tmp_path / "soft", base)
    engine = start(base, **TELLING, enable_lora=True, enable_prompt_adapter=True)
    plain, tokens = engine.load_adapter(tmp_path / "plain"), engine.load_adapter(tmp_path / "tokens")
    soft = engine.load_adapter(tmp_path / "soft", "soft prompt")
    subjects = [Subject(LONG, plain), Subject(SHORT), Subject(SHORT, tokens), Subject(SHORT, soft)]
    assert Circumstances(engine, subjects, (None, plain, tokens, soft)).differences() == {}


@pytest.mark.parametrize("drafter", ["ngram", pytest.param("itself", marks=SLOW_ON_A_CPU)])
def test_drafts_change_no_bit(drafter, tmp_path):
    """Nearly all of the first one's are rejected, and of the other's accepted."""
    family, changes, _, options = CASES["dense"]
    plain = Circumstances(start(write(tmp_path, family, changes), **options)).alone()
    model = {"speculative_model": "[ngram]" if drafter == "ngram" else str(tmp_path)}
    engine = start(tmp_path, **options, **model, fixed_draft_length=True, num_speculative_tokens=3)
    assert Circumstances(engine).differences(plain, ["in_small_chunks", "preempted", "in_a_crowd"]) == {}
    assert engine.drafting.tally.drafted


@pytest.mark.skipif(ON_CARD, reason="ranks in threads run no graphs")
def test_three_ranks_by_two_stages(tmp_path):
    write(tmp_path, "llama 3", HEADS | {"num_attention_heads": 6, "num_key_value_heads": 3})
    engine = RanksEngine(tmp_path, 3, stages=2, sizes=SIZES, deterministic=True, **FP32)
    assert Circumstances(engine).differences(names=["in_a_crowd"]) == {}


@pytest.mark.parametrize("family", ["gemma3", pytest.param("qwen2_5_vl", marks=SLOW_ON_A_CPU)])
def test_images(family, tiny_vlm):
    """One's tokens see each other, and the other's have positions on several axes."""
    rig = VisionRig(tiny_vlm(family), deterministic=True)
    invariance.require(True)  # The rig's frontend has since opened the model without the flag.
    lone = [rig.serve([case])[0] for case in rig.mixed_cases()]
    rig.engine.start_afresh(step_tokens=29)
    together, cached = rig.serve(rig.mixed_cases()), rig.serve(rig.mixed_cases(), sampling=GREEDY)
    assert any(result.cached_tokens for result in cached)
    assert list(map(first_difference, together + cached, lone * 2)) == [None] * 2 * len(lone)


def test_equal_alternatives_come_in_the_order_of_their_ids(tmp_path):
    """Whatever a neighbour asks for. Each row of the head occurs 40 times."""
    head = load_file(write(tmp_path, "llama 3") / "model.safetensors")["lm_head.weight"]
    edit_tensors(tmp_path, {"lm_head.weight": head[:8].repeat(VOCAB // 8, 1)})
    samplings = [Sampling(temperature=0, logprobs=top) for top in (5, 100)]
    engine = start(tmp_path, **BF16)
    for result, *_ in (engine.generate([[7, 8]] * count, 3, samplings[:count]) for count in (1, 2)):
        for token, score in zip(result.tokens[2:], result.scores, strict=True):
            assert (score.top_ids, score.rank) == (list(range(token, 40, 8)), 1)


def test_a_plan_has_room_for_the_ranks_terms_and_the_scores_keys(tmp_path):
    write(tmp_path, "llama 3", HEADS | {"num_attention_heads": 8, "num_key_value_heads": 4})
    usual, invariant = (outline(tmp_path, 4, deterministic=flag, **BF16).model.ranks[0] for flag in (False, True))
    activations, logits = (
        [rank.memory.buffers[name] for rank in (usual, invariant)] for name in ("activations", "logits and sampler")
    )
    assert activations[1].per_step_token - activations[0].per_step_token == 4 * HIDDEN * 2
    assert logits[1].fixed - logits[0].fixed >= 64 * VOCAB * 8


def test_a_model_of_the_fallback_is_refused_by_a_start_and_by_a_plan(tmp_path):
    write_tiny_model(tmp_path, "olmo2")
    for begin in (open_loader, outline):
        with pytest.raises(StartupError, match="--deterministic cannot hold: Olmo2ForCausalLM has no native family"):
            begin(tmp_path, deterministic=True)


def test_a_model_without_tokens_is_refused(tmp_path):
    write_pooler(tmp_path)
    with pytest.raises(StartupError, match=r"--deterministic cannot hold: .* only embeds or scores"):
        open_loader(tmp_path, deterministic=True)


def test_devices_without_invariant_kernels_are_refused(tmp_path, monkeypatch):
    write_tiny_model(tmp_path)
    monkeypatch.setattr(cpu, "library", lambda: None)
    with pytest.raises(StartupError, match="--deterministic cannot hold: the CPU kernels could not be built"):
        open_loader(tmp_path, device="cpu", deterministic=True)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    with pytest.raises(StartupError, match=r"--deterministic cannot hold: .* only on NVIDIA's cards"):
        outline(tmp_path, deterministic=True)
