"""Each family through the 16-bit kernels and the graphs, which the float32 tests of tests/workers pass by."""

import pytest
import torch

from cypris_proto.sampling import Sampling
from tests.support.families import CASES
from tests.support.local_engine import LocalEngine
from tests.support.models import reference_logprobs, write_tiny_model
from tests.workers import test_expert_formats as expert_formats
from tests.workers.test_models import random_prompts

pytestmark = pytest.mark.gpu

SCORED = Sampling(temperature=0, logprobs=64, prompt_logprobs=64)


def assert_as_close_to_float32_as_transformers(folder, reference, dtype):
    """By medians, since a rounding may send a token to another expert."""
    results = LocalEngine(folder, dtype=dtype).generate(random_prompts(130, 1, 17), 24, SCORED)
    exact = [reference_logprobs(reference, result.tokens) for result in results]
    reference.to(getattr(torch, dtype))
    pairs = list(zip(results, exact, strict=True))
    ours = torch.cat([result.errors_against(own) for result, own in pairs]).abs()
    theirs = torch.cat([reference_logprobs(reference, result.tokens) - own for result, own in pairs]).abs()
    assert ours.isfinite().all() and ours.median() < 2 * theirs.median()


@pytest.mark.parametrize("family", CASES)
def test_bfloat16(family, tmp_path):
    model_type, settings = CASES[family]
    reference = write_tiny_model(tmp_path, model_type, **settings)
    assert_as_close_to_float32_as_transformers(tmp_path, reference, "bfloat16")


@pytest.mark.parametrize(
    "case", ["gptq, act-order", "awq", "fp8, blocks", "an order for each matrix", "only the gates"]
)
def test_packed_experts_in_float16(case, tmp_path):
    reference = expert_formats.write(tmp_path, *expert_formats.CASES[case])
    assert_as_close_to_float32_as_transformers(tmp_path, reference, "float16")


def test_mxfp4_in_bfloat16(tmp_path):
    assert_as_close_to_float32_as_transformers(tmp_path, expert_formats.write_mxfp4(tmp_path), "bfloat16")
