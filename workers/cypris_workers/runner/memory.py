"""How much memory the runner takes besides the KV pages. Change this with the buffers that it counts."""

import torch

from cypris_kernels.attention.reference import GATHERED_POSITIONS
from cypris_proto.description import MemoryNeeds
from cypris_proto.sampling import MAX_LOGIT_BIASES
from cypris_workers.models.config import DecoderConfig
from cypris_workers.runner.kv_store import group_layers
from cypris_workers.runner.scores import LINES_AT_ONCE

# The CUDA context, library workspaces, the graphs themselves and pieces of unpacked weights; on a CPU, masks too.
RUNTIME_BYTES = {"cuda": 2**30, "cpu": 2**29}
FRAGMENTATION = 2  # The allocator keeps freed blocks of sizes that the next tensor does not have.


def memory_needs(config: DecoderConfig, weight_bytes: int, dtype: torch.dtype, device: torch.device) -> MemoryNeeds:
    element, groups = dtype.itemsize, group_layers(config.windows)
    widest_block = max(3 * config.mlp_width, (3 * config.heads + 2 * config.kv_heads) * config.head_size)
    # On a CPU, attention gathers one layer's keys and values, and widens them to float32.
    gathered = 2 * config.kv_heads * config.head_size * (element + 4) if device.type == "cpu" else 0
    return MemoryNeeds(
        weights=weight_bytes,
        fixed=RUNTIME_BYTES[device.type]
        + LINES_AT_ONCE * config.vocab_size * (element + 8)
        + GATHERED_POSITIONS * gathered,
        per_step_token=FRAGMENTATION * element * (4 * config.hidden + widest_block),
        # Logits twice; then scores, the truncation's scratch and the penalties' counts.
        per_row=config.vocab_size * (2 * element + 12) + 8 * MAX_LOGIT_BIASES,
        per_position=4 * config.head_size + gathered,
        per_row_position=4 + -(-len(groups) // 4),  # The token, and a table entry per page of 16 or more.
        per_cached_token=len(groups[0]) * 2 * config.kv_heads * config.head_size * element,
    )
