"""A full-size model on the card. Needs 64 GB of its memory, and 16 GB of disk unless LLAMA_8B names the checkpoint."""

import os
import random
from pathlib import Path

import pytest
import torch
import transformers
import triton

from cypris_kernels import invariance
from cypris_proto.description import Sizes
from cypris_proto.sampling import Sampling
from cypris_workers.random_checkpoint import write_checkpoint
from tests.support.circumstances import Circumstances
from tests.support.local_engine import LocalEngine
from tests.support.models import reference_logprobs

pytestmark = pytest.mark.gpu

SIZES = Sizes(max_model_len=2048, rows=48, step_tokens=512, page_size=64, pages=400)
RNG = random.Random(0)
PROMPTS = [RNG.choices(range(300, 30000), k=length) for length in [700, 1, 130, *RNG.choices(range(2, 200), k=45)]]
SHARING = [PROMPTS[0] + prompt for prompt in PROMPTS[1:20]]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    if torch.cuda.get_device_properties().total_memory < 64e9:
        pytest.skip("the float32 reference needs a larger card")
    if written := os.environ.get("LLAMA_8B"):
        return Path(written)
    write_checkpoint("llama-8b", folder := tmp_path_factory.mktemp("llama-8b"), "bf16")
    return folder


def test_logits_agree_with_transformers_within_bf16_error(folder):
    engine, scored = LocalEngine(folder, SIZES), Sampling(temperature=0, logprobs=64, prompt_logprobs=64)
    results = engine.generate(PROMPTS[:24], 24, scored)[:3] + engine.generate([PROMPTS[2]], 64, scored)
    results += engine.generate(SHARING, 64, Sampling(temperature=0, logprobs=64))[-1:]
    del engine
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).cuda()
    rounded = [reference_logprobs(reference, result.tokens) for result in results]
    reference.float()
    for result, theirs in zip(results, rounded, strict=True):
        exact = reference_logprobs(reference, result.tokens)
        our_error, their_error = (
            e.square().mean().sqrt() for e in (result.errors_against(exact), (theirs - exact)[-len(result.scores) :])
        )
        print(f"RMS logprob error against float32: ours {our_error:.4f}, transformers' bfloat16 {their_error:.4f}")
        assert our_error < 1.25 * their_error


def test_graph_replay_agrees_with_eager_and_nothing_compiles_once_warm(folder, monkeypatch):
    kinds = [{"temperature": 0, "logprobs": 5}, {"top_k": 50, "top_p": 0.9, "repetition_penalty": 1.1, "logprobs": 0}]
    kinds += [{"top_p": 0.8, "logit_bias": {5: 2.0}, "prompt_logprobs": 1}]
    samplings = [Sampling(seed=index, **kinds[index % 3]) for index in range(len(PROMPTS))]
    runs, compiled = [], []
    for graphs in (True, False):
        engine = LocalEngine(folder, SIZES, graphs)
        with monkeypatch.context() as patch:
            patch.setattr(
                triton.knobs.runtime, "jit_post_compile_hook", lambda **kernel: compiled.append(kernel["repr"])
            )
            runs.append(engine.generate(PROMPTS, 40, samplings) + engine.generate(SHARING, 40, samplings[0]))
    assert runs[0] == runs[1]
    assert not compiled


def test_with_deterministic_no_circumstance_changes_a_bit(folder):
    try:
        engine = LocalEngine(folder, SIZES, deterministic=True)
        assert Circumstances(engine).differences() == {}
    finally:
        invariance.require(False)
