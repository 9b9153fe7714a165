"""Ranks as real processes, over gloo. With a card they all share it."""

import random
import shlex
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from gguf import GGMLQuantizationType as Type

from tests.support.gguf_files import write_gguf
from tests.support.models import VOCAB, reference_logprobs, write_tiny_model
from tests.support.packers import awq, gptq, write_quantized
from tests.support.server import Server

SHAPE = {"hidden_size": 256, "intermediate_size": 768, "num_attention_heads": 8, "num_hidden_layers": 3}
LAYOUTS = ["-tp 2", "-tp 3", "-pp 2", "-tp 2 -pp 2 --pipeline-layers 1,2"]
QUICK = ("gptq act-order", LAYOUTS[-1])
MARLIN_LINE = (
    "run ./llama-3-marlin/ --quantization marlin --tensor-parallel-size 2 --gpu-memory-utilization 1.0 "
    "--kv-cache-dtype fp8 --max-model-len 8192 --host 127.0.0.1 --port 0 --served-model-name custom_model"
)


def write_mixed_gguf(folder):
    reference = write_tiny_model(folder / "original", **SHAPE)
    kinds = {"attn_v": Type.Q5_0, "attn_output": Type.Q6_K, "ffn_down": Type.Q3_K, "token_embd": Type.Q4_1}
    write_gguf(folder / "model.gguf", reference, lambda key: kinds.get(key.split(".")[-2], Type.Q8_0))
    return reference


WRITERS = {
    "unquantized": lambda folder: write_quantized(folder, {}, None, SHAPE),
    "gptq act-order": lambda folder: write_quantized(folder, gptq(4, 128, order="shared"), {"desc_act": True}, SHAPE),
    "awq": lambda folder: write_quantized(folder, awq(128), {"quant_method": "awq"}, SHAPE),
    "gguf": write_mixed_gguf,
}


@pytest.fixture
def device():
    return "cuda" if torch.cuda.is_available() else "cpu"


def scores_of(server, prompts):
    """Of each prompt token and of 8 greedy ones, asked for all at once."""

    def ask(prompt):
        return server.complete(prompt, max_tokens=8, temperature=0, echo=True, logprobs=0, ignore_eos=True).choices[0]

    with ThreadPoolExecutor(len(prompts)) as pool:
        return [choice.logprobs for choice in pool.map(ask, prompts)]


@pytest.mark.parametrize(
    ("weights", "layout"),
    [
        pytest.param(weights, layout, marks=() if (weights, layout) == QUICK else pytest.mark.slow)
        for weights in WRITERS
        for layout in LAYOUTS
    ],
)
def test_logits_are_those_of_the_whole_model(weights, layout, device, tmp_path):
    reference, rng = WRITERS[weights](tmp_path), random.Random(0)
    prompts = [rng.choices(range(2, VOCAB), k=length) for length in (150, 3, 40, 64, 17)]
    flags = ["--dtype", "float32", "--max-num-batched-tokens", 64, "--kv-cache-memory", "64MiB", "--device", device]
    with Server("run", tmp_path, *layout.split(), *flags) as server:
        scores = scores_of(server, prompts)
    for prompt, own in zip(prompts, scores, strict=True):
        tokens = list(prompt)
        for _ in range(8):
            tokens.append(int(reference_logprobs(reference, [*tokens, 0])[-1].argmax()))
        expected = reference_logprobs(reference, tokens).gather(1, torch.tensor(tokens[1:])[:, None])[:, 0]
        torch.testing.assert_close(torch.tensor(own.token_logprobs[1:]), expected, atol=2e-3, rtol=0)


def test_the_line_that_aphrodite_died_of(device, tmp_path):
    shape = SHAPE | {"max_position_embeddings": 8192}
    reference = write_quantized(tmp_path / "llama-3-marlin", gptq(4, 128), {"quant_method": "gptq"}, shape)
    prompt = random.Random(0).choices(range(2, VOCAB), k=300)
    with Server(*shlex.split(MARLIN_LINE), cwd=tmp_path, CYPRIS_DEVICE=device) as server:
        (scores,) = scores_of(server, [prompt])
        assert server.model == "custom_model" and server.chat("Hello", max_tokens=4).usage.completion_tokens
        assert ("without" in server.log and "graphs" in server.log) == (device == "cuda")
    expected = reference_logprobs(reference, prompt).gather(1, torch.tensor(prompt[1:])[:, None])[:, 0]
    assert (torch.tensor(scores.token_logprobs[1 : len(prompt)]) - expected).abs().mean() < 0.15 * expected.std()
