"""Finds the fastest attention tiles for the common head sizes."""

import contextlib
import itertools
import statistics
from functools import partial

import numpy as np
import torch
from triton.runtime.errors import OutOfResources

from cypris_kernels import tile_table
from cypris_kernels.attention import paged_attention_triton
from cypris_kernels.attention.tiles import Heads, table_key
from cypris_kernels.attention.work import Ints, Work, WorkPlanner
from cypris_kernels.paged import PagedKV, Tokens
from cypris_kernels.tuning.timing import copies_of, microseconds

PAGE = 64
HEAD_SIZES = (64, 128, 256)
CACHE_TYPES = {2: torch.bfloat16, 1: torch.float8_e4m3fn}
CANDIDATES = {
    "prefill": [[128, 64, 8, 3], [128, 64, 8, 2], [128, 64, 4, 3], [64, 64, 4, 3], [64, 64, 4, 2], [64, 32, 4, 3]],
    "decode": [[16, 64, 4, 3], [16, 64, 2, 3], [16, 64, 4, 2], [16, 32, 2, 4], [16, 32, 4, 3]],
    "deep decode": [[], [16, 64, 4, 5], [16, 64, 4, 9]],  # The first is none.
}
# Sequences, the tokens of each, and their mean length.
STEPS = {
    "prefill": [(1, 2048, 8192), (1, 1024, 1024)],
    "decode": [(1, 1, 300), (1, 1, 16000), (48, 1, 1100)],
    "deep decode": [(1, 1, 300), (1, 1, 16000), (20, 1, 1100), (32, 1, 1100)],
}


def measure_attention() -> tile_table.Entries:
    entries = {}
    for cache_bytes, size in itertools.product(CACHE_TYPES, HEAD_SIZES):
        heads = Heads(32, 8, size, 2, cache_bytes)
        for kernel, tiles in CANDIDATES.items():
            key, times = table_key(kernel, heads), []
            for tile in tiles:
                with tile_table.trying({key: tile}), contextlib.suppress(OutOfResources):
                    times.append((statistics.geometric_mean(_time(heads, *step) for step in STEPS[kernel]), tile))
            print(f"{key}: " + ", ".join(f"{tile} {time:.1f} us" for time, tile in times))
            entries[key] = min(times)[1]
    return entries


def _time(heads: Heads, sequences: int, count: int, mean_length: int) -> float:
    rows, counts = np.arange(sequences, dtype=np.int32), np.full(sequences, count, np.int32)
    lengths = (mean_length * (0.25 + 1.5 * (rows + 0.5) / sequences)).astype(np.int32)
    planner, width = WorkPlanner(heads), int(lengths.max()) // PAGE + 1

    def listed(items: Ints) -> torch.Tensor:
        return torch.tensor(np.pad(items, ((0, 1), (0, 0))), dtype=torch.int32).contiguous()

    decode = planner.plan_singles(rows, rows, lengths, []).decode
    prefill = listed(planner.plan_runs(rows * count, rows, counts, lengths)) if count > 1 else None
    arrivals = torch.zeros(len(decode), heads.groups, dtype=torch.int32)
    work = Work(listed(decode if count == 1 else decode[:0]), prefill, None, len(decode), arrivals)
    positions = torch.cat([torch.arange(length - count, length) for length in lengths]).int()
    tokens = Tokens(torch.tensor(rows.repeat(count)), positions)
    parts, kv_heads, lanes = heads.cached
    queries = torch.randn(len(positions), heads.query, lanes, dtype=torch.bfloat16)
    table = torch.randperm(sequences * width, dtype=torch.int32).view(sequences, width)
    layer = (parts, table.numel(), kv_heads, PAGE, lanes)
    layers = torch.randn(copies_of(heads.cache_bytes * int(np.prod(layer))), *layer, dtype=queries.dtype)
    scales = torch.ones(2, heads.kv) if heads.cache_bytes == 1 else None
    layers = layers.to(CACHE_TYPES[heads.cache_bytes])
    caches = [PagedKV(own[0], own[-1, ..., : heads.size], table, scales=scales) for own in layers]
    return microseconds([partial(paged_attention_triton, queries, 0.1, tokens, cache, work) for cache in caches])
