"""A scattered, poisoned KV cache with a step over it."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from cypris_kernels.attention.tiles import Heads
from cypris_kernels.attention.work import DECODE_FIELDS, Prefix, SharedWork, SinglesPlan, Work, WorkPlanner
from cypris_kernels.paged import PagedKV, Tokens

FLOAT8S = [torch.float8_e4m3fn, torch.float8_e5m2]


@dataclass
class PagedStep:
    queries: torch.Tensor
    tokens: Tokens
    cache: PagedKV
    work: Work
    contexts: list  # Per sequence, its keys and values: [2, length, kv heads, head size].


def paged_step(
    sequences, heads, kv_heads, head_size, dtype, page_size=16, window=None, slack=0, prefixes=(), float8=None, rotary=0
):
    """`sequences` holds (tokens in this step, length after it). The planner is told lengths `slack` too long.

    `prefixes` holds (sequences, length): these have that many positions in common. They must come before any run.
    `float8` is the cache's type, if it is not `dtype`. With `rotary`, the cache is latent, and that many of a head's
    lanes are no part of its value.
    """
    counts, lengths = np.array(sequences, np.int32).T
    pages_each = -(-lengths // page_size)
    free = (torch.randperm(int(pages_each.sum())) + 1).int()
    memory = torch.full((2, len(free) + 1, kv_heads, page_size, head_size), torch.nan).to(float8 or dtype)
    scales = random_scales(kv_heads) if float8 else None
    parts, value_size = [0, 0] if rotary else [0, 1], head_size - rotary
    factors = scales[parts, None, :, None] if float8 else 1
    rows = np.arange(len(sequences), dtype=np.int32)[::-1].copy()
    table = torch.zeros(len(rows), int(pages_each.max()), dtype=torch.int32)
    contexts = []
    for row, count, length, pages in zip(rows, counts, lengths, free.split(pages_each.tolist()), strict=True):
        table[row, : len(pages)] = pages
        context = (torch.randn(2, length, kv_heads, head_size)[parts] / factors).to(memory.dtype)
        for (leader, *followers), shared in prefixes:
            if len(contexts) in followers:
                context[:, :shared] = contexts[leader][:, :shared]
        contexts.append(context)
        held = torch.arange(max(0, length - count + 1 - window) if window else 0, length)
        for part in range(2):
            memory[part, pages[held // page_size], :, held % page_size] = contexts[-1][part, held]

    positions = torch.cat([torch.arange(length - count, length) for count, length in sequences]).int()
    planner = WorkPlanner(shape := Heads(heads, kv_heads, value_size, dtype.itemsize, memory.element_size(), rotary))
    starts, single, bounds = counts.cumsum(dtype=np.int32) - counts, counts == 1, lengths + slack
    singles, most = SinglesPlan(np.zeros((0, DECODE_FIELDS))), len(rows)
    if single.any():
        groups = [Prefix(np.array(members), length) for members, length in prefixes]
        singles = planner.plan_singles(
            starts[single], rows[single], bounds[single], groups, beside_runs=not single.all()
        )
    runs = planner.plan_runs(starts[~single], rows[~single], counts[~single], bounds[~single])
    work = Work(
        decode=padded(singles.decode, planner.most_decode_items(most)),
        prefill=None if single.all() else padded(runs, planner.most_prefill_items(len(positions), most)),
        shared=None
        if singles.shared is None
        else SharedWork(padded(singles.shared, planner.most_shared_items(most)), padded(singles.members, most + 1)),
        slots=planner.most_slots(most),
        arrivals=torch.zeros(planner.most_slots(most), shape.groups, dtype=torch.int32),
    )
    queries = torch.randn(len(positions), heads, head_size).to(dtype)
    tokens = Tokens(torch.tensor(rows.repeat(counts)), positions)
    contexts = [context.double() * factors for context in contexts]
    cache = PagedKV(memory[0], memory[parts[1], ..., :value_size], table, window, scales)
    return PagedStep(queries, tokens, cache, work, contexts)


def with_spans(step, spans):
    """`spans` has, for each sequence, the ranges of positions whose tokens see one another."""
    reaches = step.tokens.positions.clone()
    for row, own in zip(step.tokens.rows.unique_consecutive(), spans, strict=True):
        for start, end in own:
            reaches[(step.tokens.rows == row) & (step.tokens.positions >= start) & (step.tokens.positions < end)] = (
                end - 1
            )
    return replace(step, tokens=replace(step.tokens, reaches=reaches))


def random_scales(kv_heads):
    """With the largest, many values are subnormal in e4m3."""
    return 0.02 * 1000 ** torch.rand(2, kv_heads)


def padded(items, length):
    assert len(items) < length
    return torch.tensor(np.pad(items, ((0, length - len(items)), (0, 0))), dtype=torch.int32).contiguous()


def check_every_float8(attention, float8, count):
    """A token that sees one position yields its value, here every code. A NaN among the keys spoils its head."""
    step = paged_step([(count, count)], 4, 4, 64, torch.float32, float8=float8)
    step.cache.scales.fill_(1)
    page, codes = step.cache.page_table[0, 0], torch.arange(256, dtype=torch.uint8).view(4, 64).view(float8)
    step.cache.values[page, :, 0] = codes
    torch.testing.assert_close(attention(step)[0], codes.float(), rtol=1e-4, atol=0, equal_nan=True)
    step.cache.values[page, :, 0] = torch.ones(4, 64).to(float8)
    step.cache.keys.view(torch.uint8)[page, :, 0, 0] = torch.tensor([0x7F, 0xFF, 0, 0], dtype=torch.uint8)
    assert attention(step).isnan().any(2).tolist() == [[True, True, False, False]] * count
