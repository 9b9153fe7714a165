"""A model that has no wiring file, through the real processes."""

import pytest

from tests.support.models import greedy_logprobs, write_tiny_model
from tests.support.server import Server

PROMPTS = [[5], [7, 8, 9], list(range(10, 90))]


@pytest.mark.slow
def test_replies_are_transformers(tmp_path):
    reference = write_tiny_model(tmp_path, "starcoder2", sliding_window=20)
    with Server("run", tmp_path, "--dtype", "float32", "--max-num-batched-tokens", "32") as server:
        assert "Starcoder2ForCausalLM has no native family" in server.log
        reply = server.complete(PROMPTS, temperature=0, max_tokens=30, ignore_eos=True, logprobs=0)
    for prompt, choice in zip(PROMPTS, reply.choices, strict=True):
        assert choice.logprobs.token_logprobs == pytest.approx(greedy_logprobs(reference, prompt, 30), abs=1e-3)
