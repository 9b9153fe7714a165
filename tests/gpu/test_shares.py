"""Ranks' shares and offloaded weights through the 16-bit kernels, which the float32 tests of tests/workers pass by."""

import random

import pytest
import torch
from gguf import GGMLQuantizationType as Type

from cypris_proto.description import Sizes
from cypris_proto.sampling import Sampling
from cypris_workers.random_checkpoint import write_checkpoint
from tests.support.gguf_files import write_gguf
from tests.support.local_engine import LocalEngine, RanksEngine
from tests.support.models import VOCAB, reference_logprobs, write_tiny_model
from tests.support.packers import awq, eight_bits, gptq, write_quantized

pytestmark = pytest.mark.gpu

SIZES = Sizes(max_model_len=256, rows=4, step_tokens=96, page_size=16, pages=64)
SHAPE = {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 16, "num_key_value_heads": 8}
SHAPE |= {"num_hidden_layers": 1}
PROMPTS = [random.Random(length).choices(range(VOCAB), k=length) for length in (150, 1, 30)]
SCORED = Sampling(temperature=0, logprobs=64, prompt_logprobs=64)


def write_k_quants(folder):
    reference = write_tiny_model(folder / "original", **SHAPE)
    write_gguf(folder / "model.gguf", reference, lambda key: Type.Q6_K if "output" in key else Type.Q4_K)
    return reference


WRITERS = {
    "plain": lambda folder: write_quantized(folder, {}, None, SHAPE),
    "act-order": lambda folder: write_quantized(folder, gptq(4, 128, False, order="shared"), {"sym": False}, SHAPE),
    "awq": lambda folder: write_quantized(folder, awq(128), {"quant_method": "awq"}, SHAPE),
    "fp8": lambda folder: write_quantized(folder, eight_bits(torch.float8_e4m3fn), {"quant_method": "fp8"}, SHAPE),
    "k-quants": write_k_quants,
}


@pytest.mark.parametrize("weights", WRITERS)
def test_three_ranks_are_as_close_to_transformers_as_one(weights, tmp_path):
    reference = WRITERS[weights](tmp_path)

    def error_of(engine):
        results = engine.generate(PROMPTS, 12, SCORED) + engine.generate([PROMPTS[2][:5]], 12, SCORED)
        errors = [result.errors_against(reference_logprobs(reference, result.tokens)) for result in results]
        return torch.cat(errors).square().mean().sqrt()

    assert error_of(RanksEngine(tmp_path, 3, sizes=SIZES)) < 1.5 * error_of(LocalEngine(tmp_path, SIZES, graphs=False))


@pytest.mark.parametrize("weight_format", ["bf16", "gptq"])
def test_no_kernel_reads_an_offloaded_weight_before_it_has_arrived(weight_format, tmp_path):
    """Kernels start early and read their weights first, and here the bus is always behind them."""
    write_checkpoint("qwen3-0.6b", tmp_path, weight_format)
    resident, offloaded = (
        LocalEngine(tmp_path, SIZES, graphs=False, cpu_offload_gb=size).generate(PROMPTS, 32, SCORED) for size in (0, 9)
    )
    assert offloaded == resident
