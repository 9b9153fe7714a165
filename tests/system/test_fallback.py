"""A model that has no wiring file, through the real processes."""

import pytest
import torch

from tests.support.models import write_tiny_model
from tests.support.server import Server

PROMPTS = [[5], [7, 8, 9], list(range(10, 90))]


@pytest.mark.slow
def test_replies_are_transformers(tmp_path):
    reference = write_tiny_model(tmp_path, "starcoder2", sliding_window=20)
    with Server("run", tmp_path, "--dtype", "float32", "--max-num-batched-tokens", "32") as server:
        assert "Starcoder2ForCausalLM has no native family" in server.log
        reply = server.complete(PROMPTS, temperature=0, max_tokens=30, ignore_eos=True, logprobs=0)
    for prompt, choice in zip(PROMPTS, reply.choices, strict=True):
        options = {"max_new_tokens": 30, "eos_token_id": None, "do_sample": False, "output_logits": True}
        expected = reference.generate(torch.tensor([prompt]), return_dict_in_generate=True, **options)
        best = torch.cat(expected.logits).log_softmax(-1).amax(-1)
        assert choice.logprobs.token_logprobs == pytest.approx(best.tolist(), abs=1e-3)
