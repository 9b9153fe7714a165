"""Whole models on the paths that only a card takes, so that CI sees them too."""

import pytest
import torch

from tests.support.families import CASES
from tests.support.local_engine import LocalEngine
from tests.support.models import reference_logprobs, write_tiny_model
from tests.support.pretended_card import pretended_card
from tests.workers.test_models import SCORED, random_prompts

pytestmark = [pytest.mark.slow, pytest.mark.skipif(torch.cuda.is_available(), reason="the other tests use the card")]
# Each takes seconds in the interpreter. Between them, these have every kind of block.
FAMILIES = ["command-r+", "gemma 2", "gpt-2", "qwen2-moe", "gpt-oss", "deepseek v2", "jamba", "olmoe: experts"]


@pytest.mark.parametrize("family", FAMILIES)
def test_padded_and_replayable_steps_match_transformers(family, tmp_path):
    model_type, settings = CASES[family]
    reference = write_tiny_model(tmp_path, model_type, **settings)
    with pretended_card() as captured:
        results = LocalEngine(tmp_path, dtype="float32").generate(random_prompts(1, 50, 4), 4, SCORED)
    assert {shape.has_runs for shape in captured} == {False, True}
    for result in results:
        assert result.errors_against(reference_logprobs(reference, result.tokens)).abs().max() < 1e-3
