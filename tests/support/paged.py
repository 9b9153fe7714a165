"""A scattered, poisoned KV cache with a step over it."""

from dataclasses import dataclass

import numpy as np
import torch

from cypris_kernels.attention.tiles import Heads
from cypris_kernels.attention.work import DecodeWork, Work, WorkPlanner
from cypris_kernels.paged import PagedKV, Tokens


@dataclass
class PagedStep:
    queries: torch.Tensor
    tokens: Tokens
    cache: PagedKV
    work: Work
    contexts: list  # Per sequence, its keys and values: [2, length, kv heads, head size].


def paged_step(sequences, heads, kv_heads, head_size, dtype, page_size=16, window=None, slack=0):
    """`sequences` holds (tokens in this step, length after it). The planner is told lengths `slack` too long."""
    counts, lengths = np.array(sequences, np.int32).T
    pages_each = -(-lengths // page_size)
    free = (torch.randperm(int(pages_each.sum())) + 1).int()
    memory = torch.full((2, len(free) + 1, kv_heads, page_size, head_size), torch.nan, dtype=dtype)
    rows = np.arange(len(sequences), dtype=np.int32)[::-1].copy()
    table = torch.zeros(len(rows), int(pages_each.max()), dtype=torch.int32)
    contexts = []
    for row, count, length, pages in zip(rows, counts, lengths, free.split(pages_each.tolist()), strict=True):
        table[row, : len(pages)] = pages
        contexts.append(torch.randn(2, length, kv_heads, head_size).to(dtype))
        held = torch.arange(max(0, length - count + 1 - window) if window else 0, length)
        for part in range(2):
            memory[part, pages[held // page_size], :, held % page_size] = contexts[-1][part, held]

    positions = torch.cat([torch.arange(length - count, length) for count, length in sequences]).int()
    planner = WorkPlanner(Heads(heads, kv_heads, head_size, dtype.itemsize))
    starts, single, bounds = counts.cumsum(dtype=np.int32) - counts, counts == 1, lengths + slack
    decode = torch.zeros(planner.most_decode_items(len(rows)), 4, dtype=torch.int32)
    prefill = torch.zeros(planner.most_prefill_items(len(positions), len(rows)), 4, dtype=torch.int32)
    for buffer, items in (
        (decode, planner.decode_items(starts[single], rows[single], bounds[single])),
        (prefill, planner.prefill_items(starts[~single], rows[~single], counts[~single], bounds[~single])),
    ):
        assert len(items) < len(buffer)
        buffer[: len(items)] = torch.tensor(items)
    return PagedStep(
        torch.randn(len(positions), heads, head_size).to(dtype),
        Tokens(torch.tensor(rows.repeat(counts)), positions),
        PagedKV(memory[0], memory[1], table, window),
        Work(
            DecodeWork(decode, torch.zeros(len(decode), kv_heads, dtype=torch.int32)), None if single.all() else prefill
        ),
        contexts,
    )
