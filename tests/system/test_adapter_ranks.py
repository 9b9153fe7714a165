"""Adapters on ranks that are real processes, over gloo, against peft. With a card they all share it."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support.adapters import logprobs_after, write_lora, write_soft_prompt
from tests.support.models import VOCAB
from tests.support.server import Server
from tests.system.test_parallel import WRITERS

FLAGS = ("--dtype", "float32", "--max-num-batched-tokens", 64, "--kv-cache-memory", "64MiB", "--max-loras", 2)
SCORED = {"max_tokens": 8, "temperature": 0, "echo": True, "logprobs": 0, "ignore_eos": True}


@pytest.mark.slow
@pytest.mark.parametrize(("weights", "layout"), [("gptq act-order", "-tp 3"), ("gguf", "-tp 2 -pp 2")])
def test_a_mixed_batch_has_the_logits_of_peft(weights, layout, tmp_path):
    base, rng = WRITERS[weights](model := tmp_path / "model"), random.Random(0)
    loras = {
        "all": {"r": 20, "use_rslora": True, "lora_alpha": 1},
        "tables": {"target_modules": ["k_proj", "embed_tokens", "lm_head"]},
        "patterns": {"rank_pattern": {"down_proj": 9}, "alpha_pattern": {"[qv]_proj": 2}},
    }
    references = {name: write_lora(tmp_path / name, base, **options) for name, options in loras.items()}
    references |= {"soft": write_soft_prompt(tmp_path / "soft", base), "base": base}
    flags = [*FLAGS, *layout.split(), "--served-model-name", "base", "--prompt-adapters", f"soft={tmp_path}/soft"]
    flags += ["--lora-modules", *(f"{name}={tmp_path / name}" for name in loras)]
    prompts = [rng.choices(range(2, VOCAB), k=length) for length in (150, 3, 40, 64, 17)]

    def scores_of(name, prompt):
        fields = SCORED | {"return_tokens_as_token_ids": True}
        return server.client.completions.create(model=name, prompt=prompt, extra_body=fields).choices[0].logprobs

    device = "cuda" if torch.cuda.is_available() else "cpu"
    with Server("run", model, *flags, "--device", device) as server, ThreadPoolExecutor(len(prompts)) as pool:
        scores = list(pool.map(scores_of, references, prompts))
    for reference, own in zip(references.values(), scores, strict=True):
        tokens = [int(token.removeprefix("token_id:")) for token in own.tokens]
        expected = logprobs_after(reference, tokens[:-1])[range(len(tokens) - 1), tokens[1:]]
        torch.testing.assert_close(torch.tensor(own.token_logprobs[1:]), expected, atol=2e-3, rtol=0)
