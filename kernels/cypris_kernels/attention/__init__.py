"""Attention over the paged KV cache, for any mix of prompts and single tokens. It is causal, but for `Tokens.reaches`.

Three kernels share one inner loop. Each reads a work list from device memory (see `work`), so a launch
depends only on the step's token bucket and can be replayed from a CUDA graph.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from cypris_kernels import cpu
from cypris_kernels.attention.decode import decode_attention
from cypris_kernels.attention.flash import Parts, heads_of
from cypris_kernels.attention.prefill import prefill_attention
from cypris_kernels.attention.reference import paged_attention_reference
from cypris_kernels.attention.shared import shared_attention
from cypris_kernels.attention.work import Work
from cypris_kernels.cpu.layer import paged_attention_cpu
from cypris_kernels.paged import PagedKV, Scoring, Tokens


def paged_attention(
    queries: Tensor,
    scale: float,
    tokens: Tokens,
    cache: PagedKV,
    work: Work,
    *,
    soft_cap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """queries and the result are [tokens, heads, head size]. The step's own KV is in the cache already.

    Over a latent cache, the result is as wide as the values. `Scoring` explains soft_cap and sinks.
    """
    if queries.is_cuda:
        return paged_attention_triton(queries, scale, tokens, cache, work, soft_cap, sinks)
    if cpu.takes(queries):
        return paged_attention_cpu(queries, scale, tokens, cache, soft_cap, sinks)
    return paged_attention_reference(queries, scale, tokens, cache, soft_cap, sinks)


def paged_attention_triton(
    queries: Tensor,
    scale: float,
    tokens: Tokens,
    cache: PagedKV,
    work: Work,
    soft_cap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Tokens that no work item names, which are padding, get undefined values."""
    heads, scoring = heads_of(queries, cache), Scoring(scale, soft_cap, sinks)
    if spare := heads.groups * heads.group - heads.query:  # A latent's groups of heads must be equal.
        queries, sinks = pad(queries, (0, 0, 0, spare)), None if sinks is None else pad(sinks, (0, spare))
        return paged_attention_triton(queries, scale, tokens, cache, work, soft_cap, sinks)[:, :-spare]
    out = queries.new_empty(len(queries), heads.query, heads.size)
    if work.prefill is not None:
        prefill_attention(out, queries, scoring, tokens, cache, work.prefill)
    slots = (work.slots, heads.query)
    parts = Parts(*(queries.new_empty(shape, dtype=torch.float32) for shape in ((*slots, heads.size), slots)))
    if work.shared:
        shared_attention(parts, queries, scoring, cache, work.shared)
    decode_attention(out, parts, queries, scoring, tokens, cache, work)
    return out
