"""A model of real size in each format that is timed, through the kernels and graphs that serve it."""

import random

import pytest
import torch
import transformers
import triton

from cypris_proto.description import Sizes
from cypris_proto.sampling import Sampling
from cypris_workers.random_checkpoint import write_checkpoint
from cypris_workers.random_checkpoint.shapes import SHAPES
from tests.support.loaded import weights_of
from tests.support.local_engine import LocalEngine
from tests.support.models import reference_logprobs

pytestmark = pytest.mark.gpu

SIZES = Sizes(max_model_len=1024, rows=24, step_tokens=384, page_size=64, pages=200)
RNG = random.Random(0)
PROMPTS = [RNG.choices(range(300, 30000), k=length) for length in [700, 1, 130, *RNG.choices(range(2, 100), k=21)]]
FLOAT8_ERROR = 0.09  # Of a logprob, from rounding every product's inputs to 4 significant bits.


@pytest.mark.parametrize("weight_format", ["gptq", "awq", "w4a16", "fp8", "q8_0", "q4_k_m"])
def test_logits_agree_with_transformers_and_nothing_compiles_once_warm(weight_format, tmp_path, monkeypatch):
    write_checkpoint("qwen3-0.6b", tmp_path, weight_format)
    engine, compiled = LocalEngine(tmp_path, SIZES), []
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **kernel: compiled.append(kernel["repr"]))
    scored = Sampling(temperature=0, logprobs=64, prompt_logprobs=64)
    results = engine.generate(PROMPTS, 24, scored)[:3] + engine.generate([PROMPTS[2][:9]], 64, scored)
    assert not compiled

    config = transformers.AutoConfig.for_model(**SHAPES["qwen3-0.6b"])
    with torch.device("cuda"):
        reference = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    assert reference.load_state_dict(weights_of(engine.model), strict=False).missing_keys == ["lm_head.weight"]
    exact = [reference_logprobs(reference, result.tokens) for result in results]
    reference.to(getattr(torch, engine.description.dtype))
    for result, own in zip(results, exact, strict=True):
        ours = result.errors_against(own).square().mean().sqrt()
        theirs = (reference_logprobs(reference, result.tokens) - own).square().mean().sqrt()
        print(f"RMS logprob error against float32: ours {ours:.4f}, transformers in 16 bits {theirs:.4f}")
        assert ours < (FLOAT8_ERROR if weight_format == "fp8" else 1.5 * theirs)
