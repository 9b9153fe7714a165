"""A scattered, poisoned KV cache with a step over it."""

from dataclasses import dataclass

import numpy as np
import torch

from cypris_kernels.attention.tiles import Heads
from cypris_kernels.attention.work import DECODE_FIELDS, Prefix, SharedWork, SinglesPlan, Work, WorkPlanner
from cypris_kernels.paged import PagedKV, Tokens


@dataclass
class PagedStep:
    queries: torch.Tensor
    tokens: Tokens
    cache: PagedKV
    work: Work
    contexts: list  # Per sequence, its keys and values: [2, length, kv heads, head size].


def paged_step(sequences, heads, kv_heads, head_size, dtype, page_size=16, window=None, slack=0, prefixes=()):
    """`sequences` holds (tokens in this step, length after it). The planner is told lengths `slack` too long.

    `prefixes` holds (sequences, length): these have that many positions in common. They must come before any run.
    """
    counts, lengths = np.array(sequences, np.int32).T
    pages_each = -(-lengths // page_size)
    free = (torch.randperm(int(pages_each.sum())) + 1).int()
    memory = torch.full((2, len(free) + 1, kv_heads, page_size, head_size), torch.nan, dtype=dtype)
    rows = np.arange(len(sequences), dtype=np.int32)[::-1].copy()
    table = torch.zeros(len(rows), int(pages_each.max()), dtype=torch.int32)
    contexts = []
    for row, count, length, pages in zip(rows, counts, lengths, free.split(pages_each.tolist()), strict=True):
        table[row, : len(pages)] = pages
        context = torch.randn(2, length, kv_heads, head_size).to(dtype)
        for (leader, *followers), shared in prefixes:
            if len(contexts) in followers:
                context[:, :shared] = contexts[leader][:, :shared]
        contexts.append(context)
        held = torch.arange(max(0, length - count + 1 - window) if window else 0, length)
        for part in range(2):
            memory[part, pages[held // page_size], :, held % page_size] = contexts[-1][part, held]

    positions = torch.cat([torch.arange(length - count, length) for count, length in sequences]).int()
    planner = WorkPlanner(Heads(heads, kv_heads, head_size, dtype.itemsize))
    starts, single, bounds = counts.cumsum(dtype=np.int32) - counts, counts == 1, lengths + slack
    singles, most = SinglesPlan(np.zeros((0, DECODE_FIELDS))), len(rows)
    if single.any():
        groups = [Prefix(np.array(members), length) for members, length in prefixes]
        singles = planner.plan_singles(starts[single], rows[single], bounds[single], groups)
    runs = planner.plan_runs(starts[~single], rows[~single], counts[~single], bounds[~single])
    work = Work(
        decode=padded(singles.decode, planner.most_decode_items(most)),
        prefill=None if single.all() else padded(runs, planner.most_prefill_items(len(positions), most)),
        shared=None
        if singles.shared is None
        else SharedWork(padded(singles.shared, planner.most_shared_items(most)), padded(singles.members, most + 1)),
        slots=planner.most_slots(most),
        arrivals=torch.zeros(planner.most_slots(most), kv_heads, dtype=torch.int32),
    )
    queries = torch.randn(len(positions), heads, head_size).to(dtype)
    tokens = Tokens(torch.tensor(rows.repeat(counts)), positions)
    return PagedStep(queries, tokens, PagedKV(memory[0], memory[1], table, window), work, contexts)


def padded(items, length):
    assert len(items) < length
    return torch.tensor(np.pad(items, ((0, length - len(items)), (0, 0))), dtype=torch.int32).contiguous()
