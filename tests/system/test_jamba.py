"""A model with recurrent layers, through the real processes."""

import pytest

from tests.support.families.hybrid import DEEP_JAMBA
from tests.support.models import greedy_logprobs, write_tiny_model
from tests.support.server import Server

PROMPTS = [[5], [7, 8, 9], list(range(10, 90)), list(range(10, 90))]
FLAGS = "--dtype float32 --max-num-batched-tokens 32 --num-gpu-blocks-override 34 --swap-space 0.01"


@pytest.mark.slow
def test_replies_are_transformers_after_an_abort_and_under_preemption(tmp_path):
    reference = write_tiny_model(tmp_path, "jamba", **DEEP_JAMBA)
    with Server("run", tmp_path, *FLAGS.split()) as server:
        assert "Prefix caching is off" in server.log and "Ignoring --swap-space" in server.log
        with server.complete([3, 4], stream=True, max_tokens=400, ignore_eos=True) as abandoned:
            next(abandoned)
        reply = server.complete(PROMPTS, temperature=0, max_tokens=100, ignore_eos=True, logprobs=0)
    for prompt, choice in zip(PROMPTS, reply.choices, strict=True):
        assert choice.logprobs.token_logprobs == pytest.approx(greedy_logprobs(reference, prompt, 100), abs=1e-3)
