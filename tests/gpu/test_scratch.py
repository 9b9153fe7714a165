"""The scratch that the memory plan gives each kind of block is enough, at a real model's widths."""

import json

import pytest
import torch

from cypris_proto.description import Sizes
from cypris_workers.runner.memory import scratch_bytes
from tests.support.families.published import MODELS, config
from tests.support.local_engine import LocalEngine

pytestmark = pytest.mark.gpu

# With few rows and long steps, the blocks' scratch outweighs the sampler's.
SIZES = Sizes(max_model_len=4096, rows=2, step_tokens=8192, page_size=64, pages=256)
ROUNDING = 24 * 2**20  # The allocator's, and its blocks for small tensors. The plan counts them with the graphs.
CONFIGS = {
    "experts": MODELS["Qwen3-30B-A3B"][2],
    "latents": MODELS["DeepSeek V2"][2] | {"n_routed_experts": 8},
    "mamba": MODELS["Jamba 1.5 Mini"][2] | {"num_experts": 2, "attn_layer_period": 3, "attn_layer_offset": 2},
    "fallback": config("Olmo2", (100352, 4096, 11008, 32, 32), 32, 4096, model_type="olmo2"),
}


@pytest.mark.parametrize("kind", CONFIGS)
def test_the_graphs_need_no_more_than_was_reserved(kind, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS[kind] | {"num_hidden_layers": 3}))
    runner = LocalEngine(tmp_path, SIZES, load_format="dummy").runner
    (planned, _), (pool, _) = scratch_bytes(runner.setup, SIZES), runner.graphs._pool_and_stream
    taken = sum(segment["total_size"] for segment in torch.cuda.memory_snapshot() if segment["segment_pool_id"] == pool)
    assert planned <= taken <= planned + ROUNDING
