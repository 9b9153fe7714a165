"""Each family through the 16-bit kernels and the graphs, which the float32 tests of tests/workers pass by."""

import pytest
import torch

from cypris_proto.sampling import Sampling
from tests.support.families import CASES
from tests.support.local_engine import LocalEngine
from tests.support.models import reference_logprobs, write_tiny_model
from tests.workers.test_models import random_prompts

pytestmark = pytest.mark.gpu

SCORED = Sampling(temperature=0, logprobs=64, prompt_logprobs=64)


@pytest.mark.parametrize("family", CASES)
def test_bfloat16_is_as_close_to_float32_as_in_transformers(family, tmp_path):
    """By medians, since a rounding may send a token to another expert."""
    model_type, settings = CASES[family]
    reference = write_tiny_model(tmp_path, model_type, **settings)
    results = LocalEngine(tmp_path, dtype="bfloat16").generate(random_prompts(130, 1, 17), 24, SCORED)
    exact = [reference_logprobs(reference, result.tokens) for result in results]
    reference.bfloat16()
    pairs = list(zip(results, exact, strict=True))
    ours = torch.cat([result.errors_against(own) for result, own in pairs]).abs()
    theirs = torch.cat([reference_logprobs(reference, result.tokens) - own for result, own in pairs]).abs()
    assert ours.isfinite().all() and ours.median() < 2 * theirs.median()
