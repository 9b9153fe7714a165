"""The published GPT-2, through the real processes, gives transformers' greedy text and logprobs."""

import pytest
import torch
import transformers

from tests.support.models import reference_logprobs
from tests.support.server import Server

GPT2 = "openai-community/gpt2"
PROMPT = "The harbour master counted the boats at dusk, and found that"


@pytest.mark.slow
def test_text_and_scores_match_transformers():
    tokenizer = transformers.AutoTokenizer.from_pretrained(GPT2)
    model = transformers.AutoModelForCausalLM.from_pretrained(GPT2, dtype=torch.float32)
    tokens = model.generate(**tokenizer(PROMPT, return_tensors="pt"), max_new_tokens=24, do_sample=False)[0].tolist()
    with Server("run", GPT2, "--max-num-batched-tokens", 5, "--dtype", "float32") as server:
        (choice,) = server.complete(PROMPT, max_tokens=24, temperature=0, logprobs=0, echo=True).choices
    assert choice.text == tokenizer.decode(tokens)
    theirs = reference_logprobs(model, tokens).gather(1, torch.tensor(tokens[1:])[:, None])
    assert choice.logprobs.token_logprobs[1:] == pytest.approx(theirs.flatten().tolist(), abs=1e-3)
